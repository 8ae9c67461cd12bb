"""One file or folder for each tool, with its record as `TOOL`. No tool imports another."""
