<?xml version="1.0" encoding="UTF-8"?>
<!-- For Gadgetron: start flowinfer for each scan, with the first python on Gadgetron's PATH. -->
<configuration>
  <version>2</version>
  <readers>
    <reader><dll>gadgetron_core_readers</dll><classname>AcquisitionReader</classname></reader>
    <reader><dll>gadgetron_core_readers</dll><classname>WaveformReader</classname></reader>
  </readers>
  <writers>
    <writer><dll>gadgetron_core_writers</dll><classname>ImageWriter</classname></writer>
  </writers>
  <stream>
    <external>
      <execute type="python" name="flowinfer.gadgets.stage" target="run"/>
      <configuration>
        <property name="role" value="gadgetron-stage"/>
        <property name="chain" value="flow"/>
        <!-- Where the headers do not state the velocity encoding, state it here:
        <property name="venc" value="150"/>
        <property name="directions" value="read,phase,slice"/>
        -->
      </configuration>
    </external>
  </stream>
</configuration>
