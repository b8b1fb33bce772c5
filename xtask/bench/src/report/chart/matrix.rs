//! An experiment's chart: panels of bars, or of lines where bars would be too many.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Area, COLOURS, Card, FAINT, GRID, INK, Origin, font, legend};
use crate::experiment::Matrix;

const MOST_BARS: usize = 18;

/// How much of the room for one value of the axis its bars take, and its points on lines.
const BARS_WIDTH: f64 = 0.8;
const LINES_WIDTH: f64 = 0.24;

fn colour(series: usize) -> RGBColor {
    COLOURS[series % COLOURS.len()]
}

pub(super) fn draw(matrix: &Matrix, origin: &Origin) -> Result<String> {
    let panels = matrix.each(|place| (place.panel.as_str(), place.unit.as_str()));
    let columns = if panels.len() == 3 { 3 } else { 2 };
    let rows = panels.len().div_ceil(columns);
    let spread =
        "Each point is a median, with a whisker from the least to the greatest.".to_owned();
    let card = Card {
        title: &matrix.title,
        subtitle: &matrix.setup,
        notes: matrix.omissions().into_iter().chain([spread]).collect(),
        origins: &[origin],
        body_height: if rows > 1 { 230 * i32::try_from(rows)? } else { 320 },
    };
    card.draw(|card, body| {
        legend(card, &matrix.each(|place| place.series.as_str()), |nth, (x, y)| {
            Ok(card.draw(&Rectangle::new([(x - 6, y - 6), (x + 6, y + 6)], colour(nth).filled()))?)
        })?;
        let mut areas = body.split_evenly((rows, columns)).into_iter().zip(panels);
        areas.try_for_each(|(area, (name, unit))| panel(&area, matrix, name, unit))
    })
}

/// Panels of one unit have one scale, which starts at zero.
fn panel(area: &Area, matrix: &Matrix, name: &str, unit: &str) -> Result<()> {
    let (xs, series) = (matrix.each(|place| place.x), matrix.each(|place| place.series.as_str()));
    let alike = matrix.points.iter().filter(|point| point.place.unit == unit);
    let top = 1.05 * alike.map(|point| point.max).fold(f64::MIN_POSITIVE.sqrt(), f64::max);
    let mut chart = ChartBuilder::on(area)
        .margin_top(30)
        .margin_right(14)
        .x_label_area_size(42)
        .y_label_area_size(42)
        .build_cartesian_2d(0.0..xs.len() as f64, 0.0..top)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .x_labels(0)
        .y_labels(7)
        .y_label_formatter(&|value| ((value * 1e3).round() / 1e3).to_string())
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(FAINT)
        .label_style(font(12, &FAINT, HPos::Right))
        .draw()?;
    area.draw_text(&format!("{name} ({unit})"), &font(14, &INK, HPos::Left), (4, 12))?;
    let below = |text: &str, x: f64, down: i32| {
        let label = Text::new(text.to_owned(), (0, down), font(12, &INK, HPos::Center));
        chart.plotting_area().draw(&(EmptyElement::at((x, 0.0)) + label))
    };
    for (slot, x) in xs.iter().enumerate() {
        below(&x.to_string(), slot as f64 + 0.5, 12)?;
    }
    below(&matrix.axis, xs.len() as f64 / 2.0, 29)?;

    let has_bars = xs.len() * series.len() <= MOST_BARS;
    let whole = if has_bars { BARS_WIDTH * (xs.len() as f64 / 2.0).min(1.0) } else { LINES_WIDTH };
    let (plot, width) = (chart.plotting_area(), whole / series.len() as f64);
    for (nth, series) in series.into_iter().enumerate() {
        let centre = |slot: usize| slot as f64 + 0.5 - whole / 2.0 + (nth as f64 + 0.5) * width;
        let found = |(slot, &x)| Some((centre(slot), matrix.at(name, series, x)?));
        let points: Vec<_> = xs.iter().enumerate().filter_map(found).collect();
        if !has_bars {
            let line: Vec<_> = points.iter().map(|(x, point)| (*x, point.median)).collect();
            plot.draw(&PathElement::new(line, colour(nth).stroke_width(2)))?;
        }
        for (x, point) in points {
            if has_bars {
                let corners = [(x - 0.45 * width, 0.0), (x + 0.45 * width, point.median)];
                plot.draw(&Rectangle::new(corners, colour(nth).filled()))?;
            } else {
                plot.draw(&Circle::new((x, point.median), 3, colour(nth).filled()))?;
            }
            let ink = if has_bars { INK } else { colour(nth) };
            plot.draw(&PathElement::new([(x, point.min), (x, point.max)], ink))?;
        }
    }
    Ok(())
}
