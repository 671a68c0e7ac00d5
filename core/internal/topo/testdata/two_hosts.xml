<!-- A made-up dump of two hosts, in the form that NCCL writes. Two ranks share the first GPU of the first. -->
<system version="1">
  <cpu host_hash="0x1a2b" numaid="0">
    <pci busid="0000:18:00.0" class="0x030200">
      <gpu dev="0" sm="90" rank="0"><nvlink target="fffffff:ffff:ff" count="18" tclass="0x068000"/></gpu>
      <gpu dev="0" sm="90" rank="1"><nvlink target="fffffff:ffff:ff" count="18" tclass="0x068000"/></gpu>
    </pci>
    <pci busid="0000:19:00.0" class="0x020700">
      <nic><net name="mlx5_0" speed="400000"/></nic>
      <nic><net name="mlx5_0" speed="400000"/></nic>
    </pci>
  </cpu>
  <cpu host_hash="0x3c4d" numaid="0">
    <pci busid="0000:18:00.0" class="0x030200">
      <gpu dev="0" sm="90" rank="4"><nvlink target="0000:3a:00.0" count="4" tclass="0x030200"/></gpu>
    </pci>
    <pci busid="0000:3a:00.0" class="0x030200"><gpu dev="1" sm="90" rank="5"/></pci>
  </cpu>
  <cpu host_hash="0x1A2B" numaid="1">
    <pci busid="0000:2a:00.0" class="0x030200">
      <gpu dev="1" sm="90" rank="2">
        <nvlink target="fffffff:ffff:ff" count="9" tclass="0x068000"/>
        <nvlink target="fffffff:ffff:ff" count="9" tclass="0x068000"/>
      </gpu>
      <gpu dev="1" sm="90" rank="3">
        <nvlink target="fffffff:ffff:ff" count="9" tclass="0x068000"/>
        <nvlink target="fffffff:ffff:ff" count="9" tclass="0x068000"/>
      </gpu>
    </pci>
  </cpu>
</system>
