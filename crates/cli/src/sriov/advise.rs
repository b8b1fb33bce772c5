//! `sriov advise`: gathers the model's parameters, and says where each came from.

use engine::topology::value::Value;
use sriov::Pf;
use sriov::advisor::{Cost, Hardware, Layout};

use super::chain::{self, ChainKeys, Load};
use super::report::{Report, Sources, verdict};
use super::{layout, measure};
use crate::tables::{paragraphs, table};
use crate::{Failure, complain, print};

/// Round figures for this daemon's switch on a recent core, and for a packet socket as its uplink.
const SWITCH: Cost = Cost::new(60.0, 0.1);
const UPLINK: Cost = Cost::new(1000.0, 0.2);

#[derive(Debug, clap::Args)]
#[command(after_help = "Example: vhost-target sriov advise --chain vms=4,frame=512,load=5Gbps")]
pub(crate) struct Args {
    /// VMs that frames from the wire pass in turn: vms=N,frame=BYTES[,load=5Gbps|2Mpps][,count=N].
    /// Repeat it for other chains. With no load, a chain is offered the line rate
    #[arg(long, required = true, value_name = "KEY=VALUE,...", value_parser = chain::parse)]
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
    /// The switch's nanoseconds for each frame from one VM to another, written as for --guest-ns
    #[arg(long, value_name = "COST", value_parser = cost)]
    switch_ns: Option<Cost>,
    /// The switch's nanoseconds for each frame to or from its uplink, written as for --guest-ns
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

impl Args {
    fn hardware(&self, pf: Option<&Pf>) -> Result<(Hardware, Sources), Failure> {
        let mut host = Hardware::reference();
        if !self.reference {
            host = host.cores(1).switch(SWITCH).uplink(UPLINK);
        }
        let rate = pf.and_then(Pf::line_rate).map(|rate| f64::from(rate) / 1e3);
        let link = pf.and_then(Pf::pcie_link).map(|link| (link.generation, link.lanes));
        let measured = self.measure.then(measure::switch).transpose()?;
        host = self.line_rate.or(rate).into_iter().fold(host, Hardware::line_rate);
        host = self.pcie.or(link).into_iter().fold(host, |host, it| host.pcie(it.0, it.1));
        host = self.packet_rate.into_iter().fold(host, Hardware::packet_rate);
        host = self.cores.into_iter().fold(host, Hardware::cores);
        host = self.guest_ns.into_iter().fold(host, Hardware::guest);
        host = self.switch_ns.or(measured).into_iter().fold(host, Hardware::switch);
        host = self.uplink_ns.into_iter().fold(host, Hardware::uplink);

        let values = host.parameters();
        let fallback = if self.reference { "reference" } else { "assumed" };
        let sources = [
            ("line-rate", "line_rate", self.line_rate.is_some(), rate.is_some()),
            ("pcie", "pcie", self.pcie.is_some(), link.is_some()),
            ("packet-rate", "packet_rate", self.packet_rate.is_some(), false),
            ("cores", "cores", self.cores.is_some(), false),
            ("guest-ns", "guest", self.guest_ns.is_some(), false),
            ("switch-ns", "switch", self.switch_ns.is_some(), self.measure),
            ("uplink-ns", "uplink", self.uplink_ns.is_some(), false),
        ];
        let sources = sources.map(|(flag, name, is_given, is_read)| {
            let source = if is_read { "this host" } else { fallback };
            [flag, &*values[name], if is_given { "given" } else { source }].map(String::from)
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
        let report = Report { chains: &self.chain, advice: &advice };
        if self.json {
            return print(&format!("{:#}\n", report.json(sources, &toml)));
        }
        let sources = table(["PARAMETER", "VALUE", "SOURCE"], sources.into_iter());
        print(&paragraphs([sources, report.table(), verdict(&advice), toml]))
    }
}
