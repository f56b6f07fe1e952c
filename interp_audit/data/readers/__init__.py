"""Stream raw records from files, directories and table objects."""
