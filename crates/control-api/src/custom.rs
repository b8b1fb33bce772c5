//! The reports of kinds that this crate does not know.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::Table;
use crate::measure::{Measure, Reading, Value};

/// Members of `status` or `stats` that a kind declares in its own module, with [`measured!`](crate::measured).
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Custom {
    /// The members, as the kind's report serialises them.
    pub members: Table,
    /// The declared metrics. JSON does not carry these.
    #[serde(skip)]
    readings: Vec<Reading>,
}

impl Custom {
    /// The members and metrics of `report`, which is a struct.
    pub fn of(report: &(impl Measure + Serialize)) -> Self {
        let members = match serde_json::to_value(report) {
            Ok(Json::Object(members)) => members,
            _ => Table::new(),
        };
        Self { members, readings: report.readings() }
    }
}

/// Members without metrics.
impl From<Table> for Custom {
    fn from(members: Table) -> Self {
        Self { members, readings: Vec::new() }
    }
}

impl Measure for Custom {
    fn measure(&self, readings: &mut Vec<Reading>) {
        readings.extend_from_slice(&self.readings);
        let is_undeclared = |member: &str| self.readings.iter().all(|own| own.member != member);
        readings.extend(self.members.iter().filter_map(|(member, value)| {
            let value = Value::Number(value.as_f64().filter(|_| is_undeclared(member))?);
            Some(Reading { member: member.clone(), metric: None, labels: Vec::new(), value })
        }));
    }
}
