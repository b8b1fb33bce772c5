//! The engine on fake kinds, with no process, socket or storage.

mod changes;
mod fake;
mod handover;
mod side_by_side;
mod supervisor;
