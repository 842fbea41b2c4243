<?xml version="1.0" encoding="UTF-8"?>
<!-- Least squares with no learned prior, for low rates and for comparison. -->
<configuration>
  <version>2</version>
  <property name="model" value="cg-sense"/>
</configuration>
