//! Commands and accidents at random, under verified I/O.
