//! The `vhost-target` command: the daemon, and the client that controls it.

#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    cli::main()
}
