//! `top`: what the daemon is doing now.

mod interval;
mod numbers;
mod screen;
mod view;

use std::io::{self, IsTerminal};
use std::thread;
use std::time::Duration;

use clap::Args;

use self::interval::{Interval, Sample};
use self::view::Order;
use crate::flags::parse;
use crate::remote::Remote;
use crate::{Failure, print};

const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(3600);

/// The width of output that is not a terminal, which is enough for every column.
const PLAIN_WIDTH: u16 = 160;

#[derive(Debug, Args)]
#[command(after_help = "Keys: q quits, s sorts by name or by load, and the arrows scroll.")]
pub(crate) struct Top {
    /// The time that each view covers, such as 500ms or 5
    #[arg(long, short = 'd', value_name = "TIME", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Print this many views as plain text, and exit [default: 1, if the output is no terminal]
    #[arg(long, short = 'n', value_parser = clap::value_parser!(u32).range(1..))]
    count: Option<u32>,
    /// The columns of plain text [default: the terminal's, or 160]
    #[arg(long, value_name = "COLUMNS", value_parser = clap::value_parser!(u16).range(20..))]
    width: Option<u16>,
}

fn interval(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.map_or_else(|| parse(text), Ok)?;
    let is_usable = (SHORTEST..=LONGEST).contains(&time);
    is_usable.then_some(time).ok_or_else(|| "give a time from 100ms to 1h".to_owned())
}

impl Top {
    pub(crate) fn run(&self, remote: Remote) -> Result<(), Failure> {
        let mut before = Sample::fetch(&remote)?;
        let is_terminal = io::stdout().is_terminal();
        let can_draw = is_terminal && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        if can_draw && io::stdin().is_terminal() && self.count.is_none() {
            return screen::run(remote, before, self.interval).map_err(|error| {
                format!("cannot use the terminal: {error}; try --count 1").into()
            });
        }
        let own_width = is_terminal.then(screen::size).map(|(columns, _)| columns);
        let width = self.width.or(own_width).unwrap_or(PLAIN_WIDTH);
        for shown in 0..self.count.unwrap_or(1) {
            thread::sleep(self.interval);
            let now = Sample::fetch(&remote)?;
            let lines = view::lines(&Interval::new(&before, &now), Order::Load, width.into());
            let text: String = lines.iter().map(|line| line.text.clone() + "\n").collect();
            print(&format!("{}{text}", if shown > 0 { "\n" } else { "" }))?;
            before = now;
        }
        Ok(())
    }
}
