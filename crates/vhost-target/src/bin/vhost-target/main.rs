//! The `vhost-target` command: the daemon, and the client that controls it.
//!
//! [`topology`] says what to serve, [`resources`] knows each kind of thing in it, [`daemon`] serves
//! it with the library, and [`cli`] is what an operator types.
//! No request of a guest passes through any of them.

#![forbid(unsafe_code)]

mod cli;
mod daemon;
mod doctor;
mod log;
mod monitor;
mod resources;
mod spdk;
mod text;
mod topology;

fn main() -> std::process::ExitCode {
    let code = cli::main();
    log::flush();
    code
}
