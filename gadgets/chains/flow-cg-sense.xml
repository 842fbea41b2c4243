<?xml version="1.0" encoding="UTF-8"?>
<!-- Least squares with no learned prior, for low rates and for comparison. -->
<configuration>
  <version>2</version>
  <stream>
    <gadget><classname>CollectNoise</classname></gadget>
    <gadget><classname>SelectImageReadouts</classname></gadget>
    <gadget><classname>TransformReadouts</classname></gadget>
    <gadget><classname>Accumulate</classname></gadget>
    <gadget><classname>WhitenNoise</classname></gadget>
    <gadget><classname>CompressCoils</classname></gadget>
    <gadget>
      <classname>Reconstruct</classname>
      <property name="model" value="cg-sense"/>
    </gadget>
    <gadget><classname>ResampleImages</classname></gadget>
    <gadget><classname>DecodeVelocity</classname></gadget>
  </stream>
</configuration>
