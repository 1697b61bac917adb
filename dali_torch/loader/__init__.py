"""The concurrent shell: workers, batch memory and the copy to the device."""
