//! The device side of split and packed virtqueues.
