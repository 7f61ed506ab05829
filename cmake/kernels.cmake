# Only an instruction set's own files get its compiler flags.
