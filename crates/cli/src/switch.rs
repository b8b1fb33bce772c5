//! `switch`: looks into the running switches.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, Subcommand};
use control_api::methods::switch as api;
use control_api::methods::switch::{CaptureData, CaptureParams, FdbEntry, FdbParams, StartParams};
use engine::topology::Name;

use super::args::Format;
use super::flags::parse;
use super::remote::Remote;
use super::tables::{or_dash, table};
use super::{Failure, complain, print};

#[derive(Debug, Subcommand)]
pub(super) enum SwitchCommand {
    /// Print the addresses that switches know
    Fdb {
        /// One switch [default: all]
        #[arg(value_parser = parse::<Name>)]
        switch: Option<Name>,
        /// Forget the learned addresses first
        #[arg(long)]
        flush: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Write what a port sends and receives as pcap, for tcpdump or Wireshark
    #[command(after_help = "To watch: vhost-target switch capture PORT | tcpdump -nr -")]
    Capture(CaptureArgs),
}

#[derive(Debug, Args)]
pub(super) struct CaptureArgs {
    /// The port
    #[arg(value_parser = parse::<Name>)]
    port: Name,
    /// The file to write [default: standard output]
    #[arg(long, short = 'w', short_alias = 'o', value_name = "FILE")]
    output: Option<PathBuf>,
    /// Stop after this many frames
    #[arg(long, short)]
    count: Option<u64>,
    /// Stop after this long, such as 10s
    #[arg(long, value_name = "TIME", value_parser = parse::<Duration>)]
    duration: Option<Duration>,
    /// Keep only this much of each frame
    #[arg(long, short, value_name = "BYTES")]
    snap_len: Option<u32>,
}

pub(super) fn run(command: SwitchCommand, remote: &Remote) -> Result<(), Failure> {
    match command {
        SwitchCommand::Fdb { switch, flush, format } => {
            let params = FdbParams { switch: switch.map(|name| name.as_str().into()), flush };
            let entries = remote.query(api::FDB, params)?;
            print(&if format.json {
                format!("{:#}\n", serde_json::json!(entries))
            } else {
                fdb_table(entries)
            })
        }
        SwitchCommand::Capture(args) => capture(&args, remote),
    }
}

fn fdb_table(entries: Vec<FdbEntry>) -> String {
    if entries.is_empty() {
        return "no addresses are known\n".into();
    }
    let rows = entries.into_iter().map(|entry| {
        let vlan = entry.vlan.map_or("all".into(), |id| or_dash(Some(id).filter(|&id| id != 0)));
        let age = entry.age_seconds.map_or("static".into(), |seconds| format!("{seconds}s"));
        [entry.switch, entry.port, vlan, entry.mac, age]
    });
    table(["SWITCH", "PORT", "VLAN", "MAC", "AGE"], rows)
}

fn capture(args: &CaptureArgs, remote: &Remote) -> Result<(), Failure> {
    let path = args.output.as_deref().filter(|&path| path != Path::new("-"));
    if path.is_none() && io::stdout().is_terminal() {
        return Err(
            "pcap is not for a terminal; give -w FILE, or pipe it to `tcpdump -nr -`".into()
        );
    }
    let params = StartParams { port: args.port.as_str().into(), snap_len: args.snap_len };
    let header = remote.query(api::CAPTURE_START, params)?;
    let result = copy(args, path, &header, remote);
    // If stopping fails too, the daemon is gone or soon ends the capture by itself.
    let params = CaptureParams { capture: header.capture };
    let _ = remote.query(api::CAPTURE_STOP, params);
    result
}

fn copy(
    args: &CaptureArgs,
    path: Option<&Path>,
    header: &CaptureData,
    remote: &Remote,
) -> Result<(), Failure> {
    let place = path.map_or("standard output".into(), |path| format!("{path:?}"));
    let cannot_write = |error| format!("cannot write to {place}: {error}");
    let mut file = match path {
        Some(path) => {
            File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
        }
        None => io::stdout().as_fd().try_clone_to_owned().map(File::from),
    }
    .map_err(cannot_write)?;

    let (started, mut left, mut missed) = (Instant::now(), args.count.unwrap_or(u64::MAX), 0);
    let mut bytes = BASE64_STANDARD.decode(&header.data)?;
    loop {
        match file.write_all(&bytes) {
            // A reader that closes the pipe early is no failure.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            result => result.map_err(cannot_write)?,
        }
        if left == 0 || args.duration.is_some_and(|duration| started.elapsed() >= duration) {
            return Ok(());
        }
        let params = CaptureParams { capture: header.capture };
        let piece = remote.query(api::CAPTURE_READ, params)?;
        bytes = BASE64_STANDARD.decode(piece.data)?;
        bytes.truncate(first_records(&bytes, &mut left));
        if piece.missed > missed && left > 0 {
            let lost = piece.missed - missed;
            complain("warning", &format!("{lost} frames came too fast to record; try --snap-len"));
            missed = piece.missed;
        }
    }
}

/// The length of up to `left` pcap records, which are counted off.
fn first_records(records: &[u8], left: &mut u64) -> usize {
    use zerocopy::FromBytes;
    let mut len = 0;
    while *left > 0
        && let Some(Ok((header, _))) = records.get(len..).map(<[u32; 4]>::read_from_prefix)
    {
        let [_seconds, _nanoseconds, kept, _original] = header;
        (len, *left) = (len + size_of_val(&header) + kept as usize, *left - 1);
    }
    len
}
