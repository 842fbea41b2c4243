<?xml version="1.0" encoding="UTF-8"?>
<!-- The chain that flow-infer runs. Copy it to make a site's own. -->
<configuration>
  <version>2</version>
  <stream>
    <gadget><classname>CollectNoise</classname></gadget>
    <gadget><classname>SelectImageReadouts</classname></gadget>
    <gadget><classname>TransformReadouts</classname></gadget>
    <gadget>
      <classname>Accumulate</classname>
      <!-- Where the headers do not state the velocity encoding, state it here:
      <property name="venc" value="150"/>
      <property name="directions" value="read,phase,slice"/>
      -->
    </gadget>
    <gadget><classname>WhitenNoise</classname></gadget>
    <gadget><classname>CompressCoils</classname></gadget>
    <gadget>
      <classname>Reconstruct</classname>
      <property name="model" value="default"/>
    </gadget>
    <gadget><classname>ResampleImages</classname></gadget>
    <gadget><classname>DecodeVelocity</classname></gadget>
  </stream>
</configuration>
