//! `sriov advise`: gathers the model's parameters, and says where each came from.

use serde_json::{Value as Json, json};
use sriov::Pf;
use sriov::advisor::{Advice, Chain, Cost, Hardware, Layout, Part};

use super::layout::{self, word};
use super::measure;
use crate::cli::tables::{paragraphs, table};
use crate::cli::{Failure, complain, print};
use crate::topology::Problem;
use crate::topology::spec::{Folder, Spec, nested, nested_table, spec};
use crate::topology::value::{Value, Whole, parsed};

/// Round figures for this daemon's switch on a recent core, and for a packet socket as its uplink.
const SWITCH: Cost = Cost::new(60.0, 0.1);
const UPLINK: Cost = Cost::new(1000.0, 0.2);

#[derive(Debug, clap::Args)]
#[command(after_help = "Example: vhost-target sriov advise --chain vms=4,frame=512,load=5Gbps")]
pub(in crate::cli) struct Args {
    /// VMs that frames from the wire pass in turn: vms=N,frame=BYTES[,load=5Gbps|2Mpps][,count=N].
    /// Repeat it for other chains. With no load, it is offered the line rate
    #[arg(long, required = true, value_name = "KEY=VALUE,...", value_parser = chain)]
    chain: Vec<ChainKeys>,
    /// The card to read the line rate and the PCIe link from [default: the host's only one]
    #[arg(long)]
    pf: Option<String>,
    /// The wire's speed in Gbit/s
    #[arg(long, value_name = "GBPS", value_parser = line_rate)]
    line_rate: Option<f64>,
    /// The PCIe generation and lanes, such as 3x8
    #[arg(long, value_name = "GENxLANES", value_parser = pcie)]
    pcie: Option<(u8, u8)>,
    /// The millions of frames a second that the card can receive while it sends as many
    #[arg(long, value_name = "MPPS")]
    packet_rate: Option<f64>,
    /// The cores that the switch may have [default: 1]
    #[arg(long, value_name = "COUNT")]
    cores: Option<u16>,
    /// A VM's own nanoseconds for each frame, and perhaps for each byte: 40 or 40+0.16
    #[arg(long, value_name = "COST", value_parser = cost)]
    guest_ns: Option<Cost>,
    /// The same for the switch, from one VM to another
    #[arg(long, value_name = "COST", value_parser = cost)]
    switch_ns: Option<Cost>,
    /// The same for the switch, to or from its uplink
    #[arg(long, value_name = "COST", value_parser = cost)]
    uplink_ns: Option<Cost>,
    /// Time the switch on this host, in place of --switch-ns
    #[arg(long, conflicts_with = "switch_ns")]
    measure: bool,
    /// Start from the host that the model was fitted to: a 40 Gbit/s XL710, and OVS-DPDK on 9 cores
    #[arg(long, conflicts_with = "pf")]
    reference: bool,
    /// Print only the topology, for the layout named or else the best
    #[arg(long, value_name = "LAYOUT", value_parser = layout::parse, conflicts_with = "json")]
    topology: Option<Option<Layout>>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

spec! {
    struct ChainKeys {
        /// Its length
        vms: Whole<1, 64, u16> = Whole(1),
        /// The frames' bytes, with their checksum
        frame: Whole<64, 9018, u16>,
        /// What is offered to it
        load: Option<Load>,
        /// How many such chains there are
        count: Whole<1, 256, u16> = Whole(1),
    }
}

/// Bits or frames a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Load {
    Bits(f64),
    Frames(f64),
}

impl Value for Load {
    const PLACEHOLDER: &'static str = "RATE";
    const EXPECTED: &'static str = "a rate with its unit, such as 500Mbps, 5Gbps, 100kpps or 2Mpps";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| {
            let text = text.to_ascii_lowercase().replace("bit/s", "bps");
            let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
            let (prefix, unit) = unit.split_at_checked(unit.len().checked_sub(3)?)?;
            let (_, scale) = [("", 1.0), ("k", 1e3), ("m", 1e6), ("g", 1e9)]
                .into_iter()
                .find(|&(known, _)| known == prefix)?;
            let rate = number.trim().parse::<f64>().ok().filter(|&rate| rate > 0.0)? * scale;
            match unit {
                "bps" => Some(Self::Bits(rate)),
                "pps" => Some(Self::Frames(rate)),
                _ => None,
            }
        })
    }

    fn write(&self) -> Json {
        match *self {
            Self::Bits(rate) => format!("{}Gbps", rate / 1e9).into(),
            Self::Frames(rate) => format!("{}Mpps", rate / 1e6).into(),
        }
    }
}

impl ChainKeys {
    fn chain(&self) -> Chain {
        let chain = Chain::new(self.vms.0, self.frame.0);
        match self.load {
            Some(Load::Bits(rate)) => chain.load(rate / 8.0 / f64::from(self.frame.0)),
            Some(Load::Frames(rate)) => chain.load(rate),
            None => chain,
        }
    }
}

fn chain(text: &str) -> Result<ChainKeys, String> {
    let table = nested_table::<Load>(&text.into());
    let table = table.map_err(|_| "give keys and values, such as vms=3,frame=512,load=5Gbps")?;
    nested(&table, &[], None).map_err(|problem| problem.to_string())
}

fn line_rate(text: &str) -> Result<f64, &'static str> {
    match Load::read(&text.into(), None) {
        Ok(Load::Bits(rate)) => Ok(rate / 1e9),
        _ => text.trim_end_matches(['G', 'g']).parse().map_err(|_| "give Gbit/s, such as 25"),
    }
}

fn pcie(text: &str) -> Result<(u8, u8), &'static str> {
    let text = text.to_ascii_lowercase().replace(".0", "").replace(' ', "");
    let parts = text.trim_start_matches("gen").split_once('x');
    let link =
        parts.and_then(|(generation, lanes)| generation.parse().ok().zip(lanes.parse().ok()));
    link.ok_or("give the generation and the lanes, such as 3x8")
}

fn cost(text: &str) -> Result<Cost, &'static str> {
    let (frame, byte) = text.split_once('+').unwrap_or((text, "0"));
    let cost = frame.trim().parse().ok().zip(byte.trim().parse().ok());
    let cost = cost.map(|(frame, byte)| Cost::new(frame, byte));
    cost.ok_or("give nanoseconds a frame, and perhaps a byte: 60 or 60+0.1")
}

/// Each parameter's flag, value and source.
type Sources = Vec<[String; 3]>;

impl Args {
    fn hardware(&self, pf: Option<&Pf>) -> Result<(Hardware, Sources), Failure> {
        let mut host = Hardware::reference();
        if !self.reference {
            (host.cores, host.between_guests) = (1, SWITCH);
            (host.from_wire, host.to_wire) = (UPLINK, UPLINK);
        }
        let read_rate = pf.and_then(Pf::line_rate).map(|rate| f64::from(rate) / 1e3);
        let read_link = pf.and_then(Pf::pcie_link).map(|link| (link.generation, link.lanes));
        let measured = self.measure.then(measure::switch).transpose()?;
        host.line_rate = self.line_rate.or(read_rate).unwrap_or(host.line_rate);
        (host.pcie_generation, host.pcie_lanes) =
            self.pcie.or(read_link).unwrap_or((host.pcie_generation, host.pcie_lanes));
        host.packet_rate = self.packet_rate.unwrap_or(host.packet_rate);
        host.cores = self.cores.unwrap_or(host.cores);
        host.guest = self.guest_ns.unwrap_or(host.guest);
        host.between_guests = self.switch_ns.or(measured).unwrap_or(host.between_guests);
        host.from_wire = self.uplink_ns.unwrap_or(host.from_wire);
        host.to_wire = self.uplink_ns.unwrap_or(host.to_wire);

        let shown = |cost: Cost| format!("{:.0}+{:.3}", cost.per_frame, cost.per_byte);
        let mut uplink = vec![shown(host.from_wire), shown(host.to_wire)];
        uplink.dedup();
        let link = format!("{}x{}", host.pcie_generation, host.pcie_lanes);
        let fallback = if self.reference { "reference" } else { "assumed" };
        let sources = [
            (
                "line-rate",
                host.line_rate.to_string(),
                self.line_rate.is_some(),
                read_rate.is_some(),
            ),
            ("pcie", link, self.pcie.is_some(), read_link.is_some()),
            ("packet-rate", host.packet_rate.to_string(), self.packet_rate.is_some(), false),
            ("cores", host.cores.to_string(), self.cores.is_some(), false),
            ("guest-ns", shown(host.guest), self.guest_ns.is_some(), false),
            ("switch-ns", shown(host.between_guests), self.switch_ns.is_some(), self.measure),
            ("uplink-ns", uplink.join(" in, "), self.uplink_ns.is_some(), false),
        ];
        let sources = sources.map(|(flag, value, is_given, is_read)| {
            let source = if is_read { "this host" } else { fallback };
            [flag.into(), value, if is_given { "given" } else { source }.into()]
        });
        Ok((host, sources.into()))
    }

    pub(super) fn run(&self) -> Result<(), Failure> {
        let only = || <[Pf; 1]>::try_from(Pf::all()).ok().filter(|_| !self.reference);
        let pf = self.pf.as_deref().map(Pf::find).transpose()?.or_else(|| only().map(|[pf]| pf));
        let (host, sources) = self.hardware(pf.as_ref())?;
        let each = |keys| std::iter::repeat_n(keys, ChainKeys::copies(keys));
        let all: Vec<&ChainKeys> = self.chain.iter().flat_map(each).collect();
        let advice = host.advise(&all.iter().map(|keys| keys.chain()).collect::<Vec<_>>())?;

        let lengths: Vec<_> = all.iter().map(|keys| keys.vms.0).collect();
        let chosen = self.topology.flatten().unwrap_or(advice.best);
        let (toml, vfs) = layout::topology(chosen, pf.as_ref().map_or("eth0", Pf::name), &lengths);
        let most = pf.as_ref().map_or(sriov::MAX_VFS, Pf::max_vfs);
        if vfs > most {
            complain(
                "warning",
                &format!("this layout takes {vfs} VFs, and the card can have {most}"),
            );
        }
        if self.topology.is_some() {
            return print(&toml);
        }
        if self.json {
            return print(&format!("{:#}\n", self.json(&advice, sources, &toml)));
        }
        let sources = table(["PARAMETER", "VALUE", "SOURCE"], sources.into_iter());
        print(&paragraphs([sources, self.table(&advice), verdict(&advice), toml]))
    }

    /// Each `--chain`, with the place of its first copy among the flows.
    fn firsts(&self) -> impl Iterator<Item = (usize, &ChainKeys)> {
        self.chain
            .iter()
            .scan(0, |next, keys| Some((std::mem::replace(next, *next + keys.copies()), keys)))
    }

    fn table(&self, advice: &Advice) -> String {
        let rows = advice.predictions.iter().flat_map(|prediction| {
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

    fn json(&self, advice: &Advice, sources: Sources, toml: &str) -> Json {
        let predictions = advice.predictions.iter().map(|prediction| {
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
            "recommended": word(advice.best),
            "topology": toml,
        })
    }
}

impl ChainKeys {
    fn copies(&self) -> usize {
        self.count.0.into()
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

fn verdict(advice: &Advice) -> String {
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
