//! The advisor's predictions, for people and as JSON.

use engine::topology::spec::Spec;
use engine::topology::value::Value;
use serde_json::{Value as Json, json};
use sriov::advisor::{Advice, Layout, Part};

use super::chain::ChainKeys;
use super::layout::word;
use crate::tables::table;

/// Each parameter's flag, value and source.
pub(super) type Sources = Vec<[String; 3]>;

/// The advice, and the `--chain`s that it is for.
pub(super) struct Report<'a> {
    pub(super) chains: &'a [ChainKeys],
    pub(super) advice: &'a Advice,
}

impl Report<'_> {
    /// Each `--chain`, with the place of its first copy among the flows.
    fn firsts(&self) -> impl Iterator<Item = (usize, &ChainKeys)> {
        self.chains
            .iter()
            .scan(0, |next, keys| Some((std::mem::replace(next, *next + keys.copies()), keys)))
    }

    pub(super) fn table(&self) -> String {
        let rows = self.advice.predictions.iter().flat_map(|prediction| {
            self.firsts().map(move |(nth, keys)| {
                let (flow, copies) = (prediction.flows[nth], f64::from(keys.count.0));
                [
                    word(prediction.layout).into(),
                    format!("{} of {} VM, {} B", keys.count.0, keys.vms.0, keys.frame.0),
                    format!("{:.2}", flow.frames_per_second * copies / 1e6),
                    format!("{:.2}", flow.bits_per_second * copies / 1e9),
                    format!("{:.1}", prediction.switch_cores),
                    flow.bottleneck.map_or("none: it carries its load".into(), |it| it.to_string()),
                ]
            })
        });
        table(["LAYOUT", "CHAINS", "MPPS", "GBIT/S", "SWITCH CORES", "BOTTLENECK"], rows)
    }

    pub(super) fn json(&self, sources: Sources, toml: &str) -> Json {
        let predictions = self.advice.predictions.iter().map(|prediction| {
            let chains = self.firsts().map(|(nth, keys)| {
                let (flow, copies) = (prediction.flows[nth], f64::from(keys.count.0));
                let mut chain = Json::from(keys.write());
                (chain["vms"], chain["count"]) = (keys.vms.write(), keys.count.write());
                chain["mpps"] = json!(flow.frames_per_second * copies / 1e6);
                chain["gbps"] = json!(flow.bits_per_second * copies / 1e9);
                chain["bottleneck"] = json!(flow.bottleneck.map(part_key));
                chain
            });
            let (chains, cores) = (Json::from_iter(chains), prediction.switch_cores);
            (word(prediction.layout), json!({ "chains": chains, "switch_cores": cores }))
        });
        let sources = sources.into_iter().map(|[flag, value, source]| {
            (flag.replace('-', "_"), json!({ "value": value, "source": source }))
        });
        json!({
            "parameters": Json::from_iter(sources),
            "layouts": Json::from_iter(predictions),
            "recommended": word(self.advice.best),
            "topology": toml,
        })
    }
}

fn part_key(part: Part) -> &'static str {
    match part {
        Part::Wire => "line_rate",
        Part::Pcie => "pcie",
        Part::Card => "packet_rate",
        Part::Guest => "guest",
        Part::Uplink => "uplink",
        Part::Port => "port",
        _ => "cores",
    }
}

pub(super) fn verdict(advice: &Advice) -> String {
    let mut best = advice.predictions.iter().filter(|it| it.layout == advice.best);
    let is_met = best.all(|it| it.flows.iter().all(|flow| flow.bottleneck.is_none()));
    let reason = if is_met { "It carries the whole load" } else { "No layout carries much more" };
    let price = match advice.best {
        Layout::Switch => "its guests can migrate",
        Layout::Vf => "it takes no core of the host's, but its guests cannot migrate",
        _ => "hops between VMs stay off PCIe, but the guests with a VF cannot migrate",
    };
    format!("Recommended: {}. {reason}, and {price}.\n", word(advice.best))
}
