//! Standard error for a daemon, which must not wait for whoever reads it.
//!
//! Polling cores log, and so do changes and the way out. Their lines go into a bounded queue, and
//! one thread, asleep while that is empty, does all the writing. What does not fit is counted.

use std::io::{self, IsTerminal, Write};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};
use std::{mem, thread};

use clap::{Args, ValueEnum};
use serde_json::json;
use tracing::level_filters::LevelFilter;

/// Room for the lines of the largest change, should they all come before the writer runs.
const MAX_QUEUED_BYTES: usize = 1 << 20;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, Args)]
#[group(id = "log")]
pub struct Options {
    /// How the log on standard error is written
    #[arg(long, value_name = "FORMAT", env = "VHOST_TARGET_LOG_FORMAT")]
    #[arg(value_enum, ignore_case = true, default_value_t)]
    log_format: Format,
    /// error, warn, info, debug or trace [default: $VHOST_TARGET_LOG, or info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
enum Format {
    /// Lines for people
    #[default]
    Text,
    /// One object a line
    Json,
}

static OPTIONS: OnceLock<Options> = OnceLock::new();

/// Must come before [`start`].
pub fn configure(options: Options) {
    OPTIONS.get_or_init(|| options);
}

fn options() -> Options {
    OPTIONS.get().copied().unwrap_or_default()
}

/// A line of "error" or "warning" in the log's format, for where `tracing` cannot be used.
pub fn notice(severity: &str, message: &str) -> String {
    if options().log_format == Format::Text {
        return format!("{severity}: {message}\n");
    }
    let timestamp = humantime::format_rfc3339_micros(SystemTime::now().max(SystemTime::UNIX_EPOCH));
    let level = if severity == "error" { "ERROR" } else { "WARN" };
    format!(
        "{}\n",
        json!({ "timestamp": timestamp.to_string(), "level": level, "message": message })
    )
}

struct Queue {
    has_writer: bool,
    bytes: Vec<u8>,
    dropped: u64,
    /// Whether anything is queued or being written.
    is_busy: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { has_writer: false, bytes: Vec::new(), dropped: 0, is_busy: false });
/// Signals a change of `is_busy`.
static CHANGED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the writer, and sends `tracing`'s events to it.
pub fn start() -> io::Result<()> {
    thread::Builder::new().name("log".to_owned()).spawn(write_forever)?;
    queue().has_writer = true;
    let Options { log_format, log_level } = options();
    let level = std::env::var("VHOST_TARGET_LOG").ok().filter(|level| !level.is_empty());
    let subscriber = tracing_subscriber::fmt()
        .with_writer(|| Stderr)
        .with_max_level(log_level.or_else(|| level?.parse().ok()).unwrap_or(LevelFilter::INFO))
        .with_target(false)
        // It would report them straight to stderr, which can block or panic.
        .log_internal_errors(false);
    let has_colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    match log_format {
        Format::Text => subscriber.with_ansi(has_colour).init(),
        Format::Json => subscriber.json().flatten_event(true).with_span_list(false).init(),
    }
    Ok(())
}

/// Waits until the queue is written, unless standard error seems to be blocked.
pub fn flush() {
    drop(CHANGED.wait_timeout_while(queue(), FLUSH_PATIENCE, |queue| queue.is_busy));
}

/// Standard error, through the queue once [`start`] has run. Each write is kept or dropped whole.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        if !queue.has_writer {
            drop(queue);
            return io::stderr().write(line);
        }
        if queue.bytes.len() + line.len() <= MAX_QUEUED_BYTES {
            queue.bytes.extend_from_slice(line);
        } else {
            queue.dropped += 1;
        }
        if !mem::replace(&mut queue.is_busy, true) {
            CHANGED.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_forever() {
    loop {
        let (mut bytes, dropped) = next_batch();
        if dropped > 0 {
            let note = format!("dropped {dropped} log lines: standard error was not being read");
            bytes.extend(notice("warning", &note).bytes());
        }
        // Line by line, so that others who share the pipe cannot split one.
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            // There is nowhere left to report that standard error is closed.
            let _ = io::stderr().write_all(line);
        }
    }
}

fn next_batch() -> (Vec<u8>, u64) {
    let mut queue = queue();
    if queue.bytes.is_empty() && queue.dropped == 0 {
        queue.is_busy = false;
        CHANGED.notify_all();
    }
    let woken = CHANGED.wait_while(queue, |queue| !queue.is_busy);
    let mut queue = woken.unwrap_or_else(PoisonError::into_inner);
    (mem::take(&mut queue.bytes), mem::take(&mut queue.dropped))
}
