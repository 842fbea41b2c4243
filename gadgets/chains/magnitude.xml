<?xml version="1.0" encoding="UTF-8"?>
<!-- Magnitude images only, whatever the velocity encoding. -->
<configuration>
  <version>2</version>
  <property name="directions" value="none"/>
</configuration>
