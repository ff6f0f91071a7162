"""Where a program's calls ran, and what would keep more of them on the device."""
