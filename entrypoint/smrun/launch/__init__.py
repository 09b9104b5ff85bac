"""Job + Machine + Script -> Plan. One module a launcher."""
