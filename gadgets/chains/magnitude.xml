<?xml version="1.0" encoding="UTF-8"?>
<!-- Magnitude images only, whatever the velocity encoding. -->
<configuration>
  <version>2</version>
  <stream>
    <gadget><classname>CollectNoise</classname></gadget>
    <gadget><classname>SelectImageReadouts</classname></gadget>
    <gadget><classname>TransformReadouts</classname></gadget>
    <gadget>
      <classname>Accumulate</classname>
      <property name="directions" value="none"/>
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
