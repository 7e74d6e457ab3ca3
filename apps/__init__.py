"""The commands. They handle arguments, and leave the work to the library."""
