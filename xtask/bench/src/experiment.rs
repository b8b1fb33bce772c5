//! A matrix of measurements of our own system, with no peer and no floor.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Bench;
use super::pairs::spread;

/// One of a paper's experiments.
pub(super) struct Experiment {
    pub(super) name: &'static str,
    pub(super) title: &'static str,
    /// The quantity that varies along the horizontal axis.
    pub(super) axis: &'static str,
    pub(super) measure: fn(&Bench, &mut Samples) -> Result<()>,
}

/// Where a figure belongs in its experiment's chart.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Place {
    pub(super) panel: String,
    pub(super) unit: String,
    pub(super) series: String,
    pub(super) x: usize,
}

/// An experiment's results so far.
#[derive(Default)]
pub(super) struct Samples {
    values: Vec<(Place, Vec<f64>)>,
    /// The machine that the experiment ran on, as a sentence.
    pub(super) setup: String,
    /// The points on the axis that need more CPUs than there are.
    pub(super) left_out: Vec<usize>,
}

impl Samples {
    pub(super) fn add(&mut self, (panel, unit): (&str, &str), series: &str, x: usize, value: f64) {
        let place = Place { panel: panel.into(), unit: unit.into(), series: series.into(), x };
        match self.values.iter_mut().find(|(known, _)| *known == place) {
            Some((_, values)) => values.push(value),
            None => self.values.push((place, vec![value])),
        }
    }
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Point {
    #[serde(flatten)]
    pub(super) place: Place,
    pub(super) median: f64,
    pub(super) min: f64,
    pub(super) max: f64,
}

/// One experiment's result. The field names are the JSON keys.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Matrix {
    pub(super) name: String,
    pub(super) title: String,
    pub(super) setup: String,
    pub(super) axis: String,
    pub(super) left_out: Vec<usize>,
    pub(super) points: Vec<Point>,
}

impl Experiment {
    pub(super) fn run(&self, bench: &Bench) -> Result<Matrix> {
        let mut samples = Samples::default();
        (self.measure)(bench, &mut samples)?;
        let point = |(place, values): (Place, Vec<f64>)| {
            let [min, median, max] = spread(values.into_iter());
            Point { place, median, min, max }
        };
        Ok(Matrix {
            name: self.name.into(),
            title: self.title.into(),
            setup: samples.setup,
            axis: self.axis.into(),
            left_out: samples.left_out,
            points: samples.values.into_iter().map(point).collect(),
        })
    }
}

impl Matrix {
    /// The different values of one field of the points, in the order of their first use.
    pub(super) fn each<'a, T: PartialEq>(&'a self, field: impl Fn(&'a Place) -> T) -> Vec<T> {
        super::report::distinct(self.points.iter().map(|point| field(&point.place)))
    }

    pub(super) fn at(&self, panel: &str, series: &str, x: usize) -> Option<&Point> {
        let is_there = |at: &Place| at.panel == panel && at.series == series && at.x == x;
        self.points.iter().find(|point| is_there(&point.place))
    }

    /// A sentence, if anything was left out.
    pub(super) fn omissions(&self) -> Option<String> {
        let points: Vec<_> = self.left_out.iter().map(usize::to_string).collect();
        let (points, axis) = (points.join(", "), self.axis.to_lowercase());
        (!points.is_empty()).then(|| format!("Left out for want of CPUs: {points} {axis}."))
    }
}
