<?xml version="1.0" encoding="UTF-8"?>
<!-- For Gadgetron: hand each scan to a running flow-serve. Gadgetron itself usually has port 9002. -->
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
      <connect address="127.0.0.1" port="9003"/>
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
