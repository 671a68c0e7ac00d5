<!-- A made-up machine with every kind of path. -->
<system version="1">
  <cpu numaid="0" affinity="000000ff">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:1b:00.0" class="0x030200">
        <gpu sm="90">
          <nvlink target="0000:a0:00.0" count="3"/>
          <nvlink target="fffffff:ffff:ff" count="3" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:1a:00.0" class="0x030200">
        <gpu><nvlink target="0000:80:00.0" count="2" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:1c:00.0" class="0x020700">
        <nic><net name="mlx5_0" speed="200000" gdr="1"/></nic>
      </pci>
      <pci busid="0000:20:00.0" class="0x060400">
        <pci busid="0000:2a:00.0">
          <gpu><nvlink target="0000:a0:00.0" count="5" tclass="0x068000"/><c2c bw="1"/></gpu>
        </pci>
      </pci>
    </pci>
    <nic><net name="eth0" speed="10000"/></nic>
  </cpu>
  <cpu numaid="1">
    <pci busid="0000:80:00.0" class="0x030000"/>
    <pci busid="0000:90:00.0"/>
    <pci busid="0000:a0:00.0" class="0x068000"/>
  </cpu>
</system>
