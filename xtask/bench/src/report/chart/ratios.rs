//! A suite's chart: each ratio with its spread, floor and goal, on a logarithmic scale.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Area, BLUE, Card, FAINT, GREEN, GRID, INK, RED, font, legend};
use crate::report::{Section, number};

const ROW: i32 = 21;

/// Room for the names, the scale's labels, and each ratio with what it is against.
const LEFT: i32 = 185;
const BELOW: i32 = 22;
const RIGHT: i32 = 290;

/// The widest scale, in powers of two. What lies beyond is drawn at its end.
const LEAST: i32 = -3;
const MOST: i32 = 4;

/// The signs, in the legend's order.
#[derive(Clone, Copy)]
enum Sign {
    Ratio,
    RatioUnderFloor,
    Floor,
    Goal,
}

impl Sign {
    fn draw(self, card: &Area, (x, y): (i32, i32)) -> Result<()> {
        let dot = |colour: RGBColor| card.draw(&Circle::new((x, y), 4, colour.filled()));
        let tick = |colour: RGBColor| {
            card.draw(&PathElement::new([(x, y - 8), (x, y + 8)], colour.stroke_width(2)))
        };
        Ok(match self {
            Self::Ratio => dot(BLUE),
            Self::RatioUnderFloor => dot(RED),
            Self::Floor => tick(INK),
            Self::Goal => tick(GREEN),
        }?)
    }
}

pub(super) fn draw(section: &Section) -> Result<String> {
    let rows = &section.rows;
    let values = || rows.iter().flat_map(|row| [row.min, row.max, row.floor, row.goal]);
    let low = (LEAST..0).rev().find(|&power| values().all(|it| it >= 2_f64.powi(power)));
    let high = (1..MOST).find(|&power| values().all(|it| it <= 2_f64.powi(power)));
    let (low, high) = (low.unwrap_or(LEAST), high.unwrap_or(MOST));
    let card = Card {
        title: &format!("Suite {}", section.suite),
        subtitle: "The median ratio over alternating pairs of runs, and its range. More is better.",
        notes: Vec::new(),
        origins: &section.origins,
        body_height: ROW * i32::try_from(rows.len())? + BELOW,
    };
    card.draw(|card, body| {
        let signs = [Sign::Ratio, Sign::RatioUnderFloor, Sign::Floor, Sign::Goal];
        legend(card, &["Ratio", "Under its floor", "Floor", "Goal"], |nth, at| {
            signs[nth].draw(card, at)
        })?;
        let (scale, count) = (f64::from(low)..f64::from(high), rows.len() as f64);
        let plot = body.margin(0, BELOW, LEFT, RIGHT);
        let chart = ChartBuilder::on(&plot).build_cartesian_2d(scale.clone(), 0.0..count)?;
        let at = |ratio: f64, down: f64| {
            chart.backend_coord(&(ratio.log2().clamp(scale.start, scale.end), count - down))
        };
        for power in low..=high {
            let ratio = 2_f64.powi(power);
            let ((x, y), ink) = (at(ratio, count), if power == 0 { FAINT } else { GRID });
            card.draw(&PathElement::new([at(ratio, 0.0), (x, y)], ink))?;
            card.draw_text(&format!("{ratio}×"), &font(12, &INK, HPos::Center), (x, y + 12))?;
        }
        for (nth, row) in rows.iter().enumerate() {
            let at = |ratio| at(ratio, nth as f64 + 0.5);
            let ((left, y), (right, _)) = (at(0.0), at(f64::MAX));
            card.draw(&PathElement::new([(left, y), (right, y)], GRID))?;
            card.draw_text(&row.name, &font(12, &INK, HPos::Right), (left - 10, y))?;
            card.draw_text(&number(row.ratio), &font(12, &INK, HPos::Right), (right + 42, y))?;
            card.draw_text(&row.against, &font(12, &FAINT, HPos::Left), (right + 52, y))?;
            let (sign, ink) = if row.ratio < row.floor {
                (Sign::RatioUnderFloor, RED)
            } else {
                (Sign::Ratio, BLUE)
            };
            card.draw(&PathElement::new([at(row.min), at(row.max)], ink.stroke_width(2)))?;
            for (sign, ratio) in
                [(Sign::Goal, row.goal), (Sign::Floor, row.floor), (sign, row.ratio)]
            {
                sign.draw(card, at(ratio))?;
            }
        }
        Ok(())
    })
}
