//! Whether the process can still have threads and descriptors.

use std::io;
use std::thread;

use parking_lot::RwLock;

/// Takes so many threads and descriptors at once, and gives them back.
pub fn check_headroom(threads: usize, descriptors: usize) -> io::Result<()> {
    let _pipes =
        (0..descriptors.div_ceil(2)).map(|_| io::pipe()).collect::<io::Result<Vec<_>>>()?;
    let gate = RwLock::new(());
    thread::scope(|scope| {
        let _closed = gate.write();
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, || drop(gate.read())).map(drop);
        (0..threads).try_for_each(spawn)
    })
}
