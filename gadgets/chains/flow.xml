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
    <gadget><classname>CalibrateFromReference</classname></gadget>
    <gadget><classname>WhitenNoise</classname></gadget>
    <gadget><classname>CompressCoils</classname></gadget>
    <gadget><classname>Reconstruct</classname></gadget>
    <gadget><classname>ResampleImages</classname></gadget>
    <gadget><classname>SubtractPhases</classname></gadget>
    <gadget><classname>CorrectMaxwell</classname></gadget>
    <gadget><classname>CorrectBackground</classname></gadget>
    <gadget><classname>UnwrapPhase</classname></gadget>
    <gadget><classname>DecodeVelocity</classname></gadget>
    <gadget><classname>CheckVelocity</classname></gadget>
    <gadget><classname>StackSlices</classname></gadget>
  </stream>
</configuration>
