//! Standard error for a daemon, which must not wait for whoever reads it.
//!
//! Polling cores log, and so do changes and the way out. Their lines go into a bounded queue, and
//! one thread, asleep while that is empty, does all the writing. What does not fit is counted.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use clap::{Args, ValueEnum};
use crossbeam_channel::{Receiver, Sender, bounded};
use serde_json::json;
use tracing::level_filters::LevelFilter;

/// Room for the lines of the largest change, should they all come before the writer runs.
const MAX_QUEUED_LINES: usize = 8192;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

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

/// Sets the log's format and level. This must come before the daemon runs.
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

enum Message {
    Line(Vec<u8>),
    /// The writer drops this sender once it has written all that came before.
    Flush(Sender<()>),
}

/// The sending end of the writer's channel.
struct Queue {
    messages: Sender<Message>,
    dropped: Arc<AtomicU64>,
}

/// Standard error and `tracing`'s subscriber belong to the process, and so does their queue.
static QUEUE: OnceLock<Queue> = OnceLock::new();

impl Queue {
    fn start(capacity: usize, output: impl Write + Send + 'static) -> io::Result<Self> {
        let (messages, receiver) = bounded(capacity);
        let queue = Self { messages, dropped: Arc::default() };
        let dropped = queue.dropped.clone();
        let write = move || write_all(&receiver, &dropped, output);
        thread::Builder::new().name("log".to_owned()).spawn(write)?;
        Ok(queue)
    }

    fn push(&self, line: &[u8]) {
        if self.messages.try_send(Message::Line(line.to_vec())).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    fn flush(&self, timeout: Duration) {
        let (deadline, (done, is_done)) = (Instant::now() + timeout, bounded(0));
        if self.messages.send_deadline(Message::Flush(done), deadline).is_ok() {
            let _ = is_done.recv_deadline(deadline);
        }
    }
}

fn write_all(messages: &Receiver<Message>, dropped: &AtomicU64, mut output: impl Write) {
    // There is nowhere left to report that standard error is closed.
    let mut write = |line: &[u8]| drop(output.write_all(line));
    for message in messages {
        if let Message::Line(line) = &message {
            write(line);
        }
        if (messages.is_empty() || matches!(message, Message::Flush(_)))
            && let count @ 1.. = dropped.swap(0, Relaxed)
        {
            let note = format!("dropped {count} log lines: standard error was not being read");
            write(notice("warning", &note).as_bytes());
        }
        if let Message::Flush(done) = message {
            drop(done);
        }
    }
}

/// Starts the writer, and sends `tracing`'s events to it.
pub(crate) fn start() -> io::Result<()> {
    let queue = Queue::start(MAX_QUEUED_LINES, io::stderr())?;
    QUEUE.get_or_init(|| queue);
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

/// Waits until the queue is written, unless standard error seems to be blocked. Call this before
/// the process exits or execs.
pub fn flush() {
    QUEUE.get().inspect(|queue| queue.flush(FLUSH_TIMEOUT));
}

/// Standard error, through the queue once the daemon runs. Each write is kept or dropped whole.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return io::stderr().write(line) };
        queue.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Shows each write to the test, and blocks until the test has taken it.
    struct Gated(Sender<String>);

    impl Write for Gated {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            self.0.send(String::from_utf8_lossy(line).into()).map_err(io::Error::other)?;
            Ok(line.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_blocked_output_holds_up_no_one_and_each_line_is_written_or_counted() {
        let (output, written) = bounded(0);
        let queue = Queue::start(4, Gated(output)).unwrap();
        (0..100).for_each(|number| queue.push(format!("{number}").as_bytes()));
        queue.flush(Duration::from_millis(1));
        let reader = thread::spawn(move || Vec::from_iter(written));
        queue.flush(Duration::from_secs(600));
        drop(queue);
        let mut lines = reader.join().unwrap();
        let note = lines.pop().unwrap();
        assert_eq!(lines[..4], ["0", "1", "2", "3"]);
        assert!(lines.len() <= 5, "{lines:?}");
        assert!(note.contains(&format!("dropped {} log lines", 100 - lines.len())), "{note}");
    }
}
