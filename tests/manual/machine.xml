<!-- The made-up machine that docs/reference/command.md shows. -->
<system version="1">
  <cpu numaid="0">
    <pci busid="0000:10:00.0" class="0x060400">
      <pci busid="0000:1a:00.0" class="0x030200">
        <gpu><nvlink target="0000:8a:00.0" count="2" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:1b:00.0" class="0x030200"><gpu/></pci>
      <pci busid="0000:1c:00.0" class="0x020700">
        <nic><net name="mlx5_0" speed="200000" gdr="1"/></nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1">
    <pci busid="0000:8a:00.0" class="0x030200">
      <gpu><nvlink target="0000:1a:00.0" count="2" tclass="0x030200"/></gpu>
    </pci>
  </cpu>
</system>
