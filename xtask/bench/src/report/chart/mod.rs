//! SVG charts. Each is a white card, so that it reads the same on a light page and on a dark one.

mod matrix;
mod ratios;

use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Line, Origin, distinct, sections};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const WIDTH: i32 = 900;
const MARGIN: i32 = 20;

/// Above the body are the title, a sentence and the legend. Below it are the notes.
const HEAD: i32 = 96;
const LEGEND_Y: i32 = 76;
const NOTE: i32 = 17;

const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
const FAINT: RGBColor = RGBColor(0x59, 0x63, 0x6e);
const GRID: RGBColor = RGBColor(0xe1, 0xe4, 0xe8);

/// Okabe and Ito's, which colour-blind readers can tell apart.
const BLUE: RGBColor = RGBColor(0x00, 0x72, 0xb2);
const GREEN: RGBColor = RGBColor(0x00, 0x9e, 0x73);
const RED: RGBColor = RGBColor(0xd5, 0x5e, 0x00);
const COLOURS: [RGBColor; 6] = [
    BLUE,
    RGBColor(0xe6, 0x9f, 0x00),
    GREEN,
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0x56, 0xb4, 0xe9),
    RED,
];

/// Writes a chart of each experiment, and one of each suite's ratios, into `dir`.
pub(crate) fn draw(lines: &[Line], dir: &Path) -> Result<()> {
    std::fs::create_dir_all(dir).with_context(|| format!("making {}", dir.display()))?;
    let save = |name: &str, svg: String| {
        let words =
            name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let path = dir.join(words.collect::<Vec<_>>().join("-") + ".svg");
        std::fs::write(&path, svg).with_context(|| format!("writing {}", path.display()))
    };
    for section in sections(lines) {
        if !section.rows.is_empty() {
            save(&format!("ratios-{}", section.suite), ratios::draw(&section)?)?;
        }
        for (matrix, origin) in section.matrices {
            save(&matrix.name, matrix::draw(matrix, origin)?)?;
        }
    }
    Ok(())
}

/// The frame around a chart's body.
struct Card<'a> {
    title: &'a str,
    subtitle: &'a str,
    notes: Vec<String>,
    origins: &'a [&'a Origin],
    body_height: i32,
}

impl Card<'_> {
    /// `body` gets the whole card, for its legend, and its own part of it.
    fn draw(mut self, body: impl FnOnce(&Area, &Area) -> Result<()>) -> Result<String> {
        let origins = self.origins.iter();
        self.notes.extend(distinct(
            origins.clone().map(|it| format!("{} on {}", it.command(), it.machine())),
        ));
        self.notes.extend(origins.map(|origin| origin.versions()).max_by_key(String::len));
        let notes_at = HEAD + self.body_height + NOTE;
        let (mut svg, height) = (String::new(), notes_at + NOTE * i32::try_from(self.notes.len())?);
        {
            let size = (WIDTH.try_into()?, height.try_into()?);
            let card = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            card.fill(&WHITE)?;
            card.draw_text(self.title, &font(19, &INK, HPos::Left), (MARGIN, 24))?;
            card.draw_text(self.subtitle, &font(13, &FAINT, HPos::Left), (MARGIN, 49))?;
            for (row, note) in (0..).zip(&self.notes) {
                card.draw_text(
                    note,
                    &font(12, &FAINT, HPos::Left),
                    (MARGIN, notes_at + NOTE * row),
                )?;
            }
            body(&card, &card.margin(HEAD, height - HEAD - self.body_height, MARGIN, MARGIN))?;
            card.present()?;
        }
        Ok(svg)
    }
}

/// Text of so many pixels, centred on its height.
fn font(pixels: i32, colour: &'static RGBColor, anchor: HPos) -> TextStyle<'static> {
    // The SVG back end divides a font's size by this.
    const SCALE: f64 = 1.24;
    let font = ("sans-serif", f64::from(pixels) * SCALE).into_font();
    TextStyle::from(font).color(colour).pos(Pos::new(anchor, VPos::Center))
}

/// Writes a legend's labels, and has `mark` draw the sign before each.
fn legend(
    card: &Area,
    labels: &[&str],
    mark: impl Fn(usize, (i32, i32)) -> Result<()>,
) -> Result<()> {
    // Fonts are the reader's, so a label's width can only be allowed for.
    const LETTER: i32 = 7;
    let mut x = MARGIN;
    for (nth, label) in labels.iter().enumerate() {
        mark(nth, (x + 6, LEGEND_Y))?;
        card.draw_text(label, &font(13, &INK, HPos::Left), (x + 18, LEGEND_Y))?;
        x += 44 + LETTER * i32::try_from(label.len())?;
    }
    Ok(())
}
