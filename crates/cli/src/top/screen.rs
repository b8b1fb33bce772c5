//! `top` on a terminal: drawing, keys, and putting the terminal back.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{mem, thread};

use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::{Print, PrintStyledContent, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use unicode_width::UnicodeWidthStr;

use super::interval::{Interval, Sample};
use super::view::{self, Order};
use crate::remote::{Remote, RemoteError};
use crate::tables::layout::{Line, Style};

/// How soon a signal is noticed.
const TICK: Duration = Duration::from_millis(100);

/// The terminal's columns and rows. A serial console knows neither.
pub(super) fn size() -> (u16, u16) {
    terminal::size().ok().filter(|&(columns, rows)| columns > 0 && rows > 0).unwrap_or((80, 24))
}

/// Keeps the terminal in raw mode on its alternate screen, until dropped.
struct Fullscreen;

impl Fullscreen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let entered = Self;
        let no_wrap = terminal::DisableLineWrap;
        execute!(io::stdout(), terminal::EnterAlternateScreen, no_wrap, cursor::Hide)?;
        Ok(entered)
    }
}

impl Drop for Fullscreen {
    fn drop(&mut self) {
        // Restoring fails only if the terminal has gone.
        let wrap = terminal::EnableLineWrap;
        let _ = execute!(io::stdout(), cursor::Show, wrap, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

struct Screen {
    /// The previous sample, once there have been two.
    before: Option<Sample>,
    now: Sample,
    /// Why the view is out of date.
    failure: Option<RemoteError>,
    order: Order,
    /// The lines that are scrolled off the top.
    skipped: usize,
}

pub(super) fn run(remote: Remote, first: Sample, interval: Duration) -> io::Result<()> {
    let is_told_to_end = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT, SIGHUP] {
        signal_hook::flag::register(signal, is_told_to_end.clone())?;
    }
    let _fullscreen = Fullscreen::enter()?;
    let updates = listen(remote, interval)?;
    let mut screen =
        Screen { before: None, now: first, failure: None, order: Order::Load, skipped: 0 };
    let (mut is_stale, mut was_overdue) = (true, false);
    // After a hangup, standard input is no longer a terminal.
    while !is_told_to_end.load(Ordering::Relaxed) && io::stdin().is_terminal() {
        let is_overdue = screen.now.taken.elapsed() > interval * 2 + Duration::from_secs(2);
        if is_stale || is_overdue != was_overdue {
            screen.draw(is_overdue)?;
        }
        let next = updates.recv_timeout(TICK).ok();
        (is_stale, was_overdue) = (next.is_some(), is_overdue);
        match next {
            Some(Update::Input(Event::Key(key))) if is_quit(key) => break,
            Some(Update::Input(Event::Key(key))) => screen.press(key.code),
            Some(Update::Sample(Ok(sample))) => {
                screen.before = Some(mem::replace(&mut screen.now, *sample));
                screen.failure = None;
            }
            Some(Update::Sample(Err(failure))) => screen.failure = Some(failure),
            Some(Update::Input(_)) | None => {}
        }
    }
    Ok(())
}

enum Update {
    Input(Event),
    Sample(Result<Box<Sample>, RemoteError>),
}

/// Each source of updates has a thread, since either can get stuck: a daemon may not answer, and crossterm
/// never returns from reading a terminal that has hung up.
fn listen(remote: Remote, interval: Duration) -> io::Result<mpsc::Receiver<Update>> {
    let (samples, updates) = mpsc::sync_channel(1);
    let input = samples.clone();
    thread::Builder::new().spawn(move || {
        while event::read().is_ok_and(|event| input.send(Update::Input(event)).is_ok()) {}
    })?;
    thread::Builder::new().spawn(move || {
        thread::sleep(interval);
        while samples.send(Update::Sample(Sample::fetch(&remote).map(Box::new))).is_ok() {
            thread::sleep(interval);
        }
    })?;
    Ok(updates)
}

fn is_quit(key: KeyEvent) -> bool {
    match key.code {
        KeyCode::Char('c' | 'd') => key.modifiers.contains(KeyModifiers::CONTROL),
        code => matches!(code, KeyCode::Char('q' | 'Q') | KeyCode::Esc),
    }
}

impl Screen {
    fn press(&mut self, key: KeyCode) {
        let page = usize::from(size().1.saturating_sub(3).max(1));
        match key {
            KeyCode::Char('s') if self.order == Order::Load => self.order = Order::Name,
            KeyCode::Char('s') => self.order = Order::Load,
            KeyCode::Up | KeyCode::Char('k') => self.skipped = self.skipped.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.skipped += 1,
            KeyCode::PageUp => self.skipped = self.skipped.saturating_sub(page),
            KeyCode::PageDown | KeyCode::Char(' ') => self.skipped += page,
            KeyCode::Home => self.skipped = 0,
            KeyCode::End => self.skipped = usize::MAX,
            _ => {}
        }
    }

    /// The title and the footer stay, and the rest scrolls between them.
    fn draw(&mut self, is_overdue: bool) -> io::Result<()> {
        let (columns, rows) = size();
        let (width, room) = (usize::from(columns), usize::from(rows.saturating_sub(2)));
        let interval = Interval::new(self.before.as_ref().unwrap_or(&self.now), &self.now);
        let mut body = view::lines(&interval, self.order, width);
        let mut title = body.remove(0);
        if let Some(failure) = &self.failure {
            title = Line::new(Style::Alert, &format!("out of date: {failure}"), width);
        } else if is_overdue {
            title = Line::new(Style::Alert, "out of date: the daemon does not answer", width);
        }
        self.skipped = self.skipped.min(body.len().saturating_sub(room));
        let other = if self.order == Order::Load { "name" } else { "load" };
        let mut footer = format!("q quit   s sort by {other}");
        if body.len() > room {
            let (first, last) = (self.skipped + 1, self.skipped + room);
            footer += &format!("   up/down scroll: {first}-{last} of {}", body.len());
        }
        body.resize(body.len().max(room), Line::new(Style::Plain, "", width));
        // A table that starts above the screen keeps its heading, in place of its first row.
        let table = body.iter().take(self.skipped + 1).rev();
        let mut table = table.take_while(|line| !line.text.is_empty());
        if let Some(heading) = table.find(|line| line.style == Style::Heading).cloned()
            && room > 1
        {
            body[self.skipped] = heading;
        }
        let footer = Line::new(Style::Title, &footer, width);

        let mut frame = Vec::new();
        let lines = [&title].into_iter().chain(&body[self.skipped..][..room]).chain([&footer]);
        for (row, Line { text, style }) in (0..rows).zip(lines) {
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::UntilNewLine))?;
            let text = text.as_str();
            match style {
                Style::Plain => queue!(frame, Print(text))?,
                Style::Title => queue!(frame, PrintStyledContent(text.bold()))?,
                Style::Alert => queue!(frame, PrintStyledContent(text.red().bold()))?,
                Style::Heading => {
                    let band = text.to_owned() + &" ".repeat(width.saturating_sub(text.width()));
                    queue!(frame, PrintStyledContent(band.reverse()))?;
                }
            }
        }
        let mut stdout = io::stdout().lock();
        stdout.write_all(&frame)?;
        stdout.flush()
    }
}
