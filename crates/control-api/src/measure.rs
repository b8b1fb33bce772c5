//! Declaring a number once, for `stats`, the tables and the metrics.

use crate::stats::{Drops, Latency};

/// Declares a report, and which of its fields are metrics.
///
/// A field's name is its JSON member, and its doc comment is the help of its metric. After `=>`
/// comes a [`counter`] or a [`gauge`], or for a field that holds further reports [`nested`] or
/// [`each`]. `stats` and `top` list every counter that is not zero, even if no table has a column
/// for it.
///
/// ```
/// use control_api::measure::{Measure, MetricType};
///
/// control_api::measured! {
///     #[derive(serde::Serialize)]
///     pub struct CacheStats {
///         /// Reads that the cache answered.
///         pub hits: u64 => counter("cache_hits_total"),
///     }
/// }
///
/// let metric = CacheStats { hits: 3 }.readings()[0].metric.unwrap();
/// assert_eq!((metric.help, metric.kind), ("Reads that the cache answered.", MetricType::Counter));
/// ```
#[macro_export]
macro_rules! measured {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $report:ident {$(
            $(#[doc = $doc:literal])*
            $(#[serde $serde:tt])*
            pub $field:ident: $type:ty $(=> $declaration:expr)?,
        )*}
    ) => {
        $(#[$attribute])*
        $visibility struct $report {$(
            $(#[doc = $doc])*
            $(#[serde $serde])*
            pub $field: $type,
        )*}

        impl $crate::measure::Measure for $report {
            fn measure(&self, readings: &mut Vec<$crate::measure::Reading>) {
                #[allow(unused_imports)]
                use $crate::measure::{Declaration, counter, each, gauge, nested};
                $(
                    let _field = $crate::measure::Field {
                        member: stringify!($field),
                        doc: concat!($($doc),*),
                    };
                    $(Declaration::record($declaration, _field, &self.$field, readings);)?
                )*
            }
        }
    };
}

/// A report that has metrics. [`measured!`] implements this trait.
pub trait Measure {
    /// Appends the report's readings.
    fn measure(&self, readings: &mut Vec<Reading>);

    /// The report's readings, in the order of its fields.
    fn readings(&self) -> Vec<Reading> {
        let mut readings = Vec::new();
        self.measure(&mut readings);
        readings
    }
}

impl<T: Measure> Measure for Option<T> {
    fn measure(&self, readings: &mut Vec<Reading>) {
        self.iter().for_each(|report| report.measure(readings));
    }
}

/// One value of a report.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    /// The JSON member that holds the value.
    pub member: String,
    /// The member's declaration. A client has none for a member that only the daemon knows.
    pub metric: Option<Metric>,
    /// The labels that tell apart the parts of one resource, such as `lun`.
    pub labels: Vec<(&'static str, String)>,
    /// The value.
    pub value: Value,
}

/// The value of a [`Reading`].
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// The value of a counter or a gauge.
    Number(f64),
    /// The value of a histogram.
    Latency(Latency),
}

/// Prometheus's types of metric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MetricType {
    /// A number that only grows while its resource runs.
    Counter,
    /// A number that rises and falls.
    Gauge,
    /// A distribution of latencies.
    Histogram,
}

/// The declaration of a metric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Metric {
    /// The name, without `vhost_target_`. `{section}` in it stands for the resource's section.
    pub name: &'static str,
    /// A sentence that names its subject.
    pub help: &'static str,
    /// The type.
    pub kind: MetricType,
    /// Whether several sections share the metric, so that it has a `section` label.
    pub is_shared: bool,
    /// A label with a fixed value, which tells apart the fields that share the metric.
    pub label: Option<(&'static str, &'static str)>,
}

/// Declares a counter. Its name ends in `_total`.
pub const fn counter(name: &'static str) -> Metric {
    Metric::new(name, MetricType::Counter)
}

/// Declares a gauge.
pub const fn gauge(name: &'static str) -> Metric {
    Metric::new(name, MetricType::Gauge)
}

impl Metric {
    pub(crate) const fn new(name: &'static str, kind: MetricType) -> Self {
        Self { name, help: "", kind, is_shared: false, label: None }
    }

    /// Gives the help, in place of the field's doc comment.
    pub const fn help(self, help: &'static str) -> Self {
        Self { help, ..self }
    }

    /// Sets [`Self::is_shared`].
    pub const fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    /// Sets [`Self::label`](field@Self::label).
    pub const fn label(self, name: &'static str, value: &'static str) -> Self {
        Self { label: Some((name, value)), ..self }
    }

    /// A reading of this metric, for a value that is no field of its report.
    pub fn reading(self, member: &str, value: Value) -> Reading {
        Reading { member: member.to_owned(), metric: Some(self), labels: Vec::new(), value }
    }

    fn of_field(self, field: Field, value: Value) -> Reading {
        let help = if self.help.is_empty() { field.doc.trim() } else { self.help };
        self.help(help).reading(field.member, value)
    }
}

/// What [`measured!`] knows of a field.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// The field's name.
    pub member: &'static str,
    /// The field's doc comment.
    pub doc: &'static str,
}

/// What may follow `=>` in [`measured!`], for a field of type `T`.
pub trait Declaration<T> {
    /// Appends the readings of the field.
    fn record(self, field: Field, value: &T, readings: &mut Vec<Reading>);
}

macro_rules! numbers {
    ($($type:ty),+) => {$(
        impl Declaration<$type> for Metric {
            fn record(self, field: Field, value: &$type, readings: &mut Vec<Reading>) {
                readings.push(self.of_field(field, Value::Number(*value as f64)));
            }
        }

        impl Declaration<Option<$type>> for Metric {
            fn record(self, field: Field, value: &Option<$type>, readings: &mut Vec<Reading>) {
                value.iter().for_each(|value| self.record(field, value, readings));
            }
        }
    )+};
}
numbers!(u8, u16, u32, u64, usize, i64, f64);

impl Declaration<bool> for Metric {
    fn record(self, field: Field, value: &bool, readings: &mut Vec<Reading>) {
        self.record(field, &u8::from(*value), readings);
    }
}

impl Declaration<Latency> for Metric {
    fn record(self, field: Field, value: &Latency, readings: &mut Vec<Reading>) {
        readings.push(self.of_field(field, Value::Latency(value.clone())));
    }
}

impl Declaration<Drops> for Metric {
    fn record(self, field: Field, drops: &Drops, readings: &mut Vec<Reading>) {
        readings.extend(drops.0.iter().map(|(reason, count)| Reading {
            labels: vec![("reason", reason.clone())],
            ..self.of_field(field, Value::Number(*count as f64))
        }));
    }
}

/// See [`nested`].
#[derive(Clone, Copy, Debug)]
pub struct Nested;

/// Declares that a field is a report with metrics of its own.
pub const fn nested() -> Nested {
    Nested
}

impl<T: Measure> Declaration<T> for Nested {
    fn record(self, _: Field, report: &T, readings: &mut Vec<Reading>) {
        report.measure(readings);
    }
}

/// See [`each`].
#[derive(Debug)]
pub struct Each<T>(&'static str, fn(&T) -> String);

/// Declares that a field is a list of reports, which `label` tells apart by the result of `name`.
pub const fn each<T>(label: &'static str, name: fn(&T) -> String) -> Each<T> {
    Each(label, name)
}

impl<T: Measure> Declaration<Vec<T>> for Each<T> {
    fn record(self, _: Field, reports: &Vec<T>, readings: &mut Vec<Reading>) {
        let Self(label, name) = self;
        for report in reports {
            readings.extend(report.readings().into_iter().map(|mut reading| {
                reading.labels.insert(0, (label, name(report)));
                reading
            }));
        }
    }
}
