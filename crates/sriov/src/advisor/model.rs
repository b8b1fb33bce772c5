//! The time that a frame takes of each part, and how the chains share them.

use super::{Chain, Flow, Hardware, Layout, Part, Prediction};

/// The preamble and the gap between frames (IEEE 802.3, 3.1 and 4.4.2).
const FRAMING_BYTES: f64 = 20.0;

/// The usual maximum payload of a PCIe packet, and what its header, sequence number and CRC add.
const TLP_PAYLOAD: f64 = 256.0;
const TLP_OVERHEAD: f64 = 24.0;

/// Gbit/s of a lane in each generation, after its line code.
const LANE_RATES: [f64; 6] = [2.0, 4.0, 7.877, 15.754, 31.508, 60.5];

/// The parts that all chains share. The others are a chain's own.
const SHARED: [Part; 5] = [Part::Wire, Part::Pcie, Part::Card, Part::Uplink, Part::Cores];

/// The seconds that one frame takes of each part, on its way along a whole chain.
struct Demand {
    shared: [f64; SHARED.len()],
    /// The chain's own slowest part.
    own: (f64, Part),
    offered: f64,
}

impl Hardware {
    fn demand(&self, layout: Layout, chain: &Chain) -> Demand {
        let (bytes, hops) = (f64::from(chain.frame), f64::from(chain.vms - 1));
        // The hops from one VM to the next that the card makes, and those that the switch does.
        let (looped, switched) = if layout == Layout::Vf { (hops, 0.0) } else { (0.0, hops) };
        let (from_wire, to_wire) = match layout {
            Layout::Switch => (self.from_wire.seconds(bytes), self.to_wire.seconds(bytes)),
            Layout::Vf | Layout::Mixed => (0.0, 0.0),
        };
        let between = self.between_guests.seconds(bytes);

        let wire = (bytes + FRAMING_BYTES) * 8.0 / (self.line_rate * 1e9);
        // Each direction has its own lanes, and a frame goes down them as often as up.
        let crossing = bytes + (bytes / TLP_PAYLOAD).ceil() * TLP_OVERHEAD + self.pcie_overhead;
        let lanes = LANE_RATES[usize::from(self.pcie_generation - 1)] * f64::from(self.pcie_lanes);
        let pcie = (1.0 + looped) * crossing * 8.0 / (lanes * 1e9 * self.pcie_efficiency);
        let card = (1.0 + looped * self.loopback) / (self.packet_rate * 1e6);
        let cores = (from_wire + switched * between + to_wire) / f64::from(self.cores);

        let port = to_wire.max(switched.min(1.0) * between);
        let guest = self.guest.seconds(bytes);
        Demand {
            shared: [wire, pcie, card, from_wire, cores],
            own: if port > guest { (port, Part::Port) } else { (guest, Part::Guest) },
            offered: chain.load.unwrap_or(1.0 / wire),
        }
    }

    pub(super) fn predict(&self, layout: Layout, chains: &[Chain]) -> Prediction {
        let demands: Vec<_> = chains.iter().map(|chain| self.demand(layout, chain)).collect();
        let shares = fill(&demands);
        let flow =
            |((chain, demand), &(share, part)): ((&Chain, &Demand), &(f64, Option<Part>))| Flow {
                frames_per_second: share * demand.offered,
                bits_per_second: share * demand.offered * f64::from(chain.frame) * 8.0,
                bottleneck: part.or(chain.load.is_none().then_some(Part::Wire)),
            };
        let flows: Vec<_> = chains.iter().zip(&demands).zip(&shares).map(flow).collect();
        let busy = flows.iter().zip(&demands).map(|(flow, Demand { shared: [.., cores], .. })| {
            flow.frames_per_second * cores * f64::from(self.cores)
        });
        Prediction {
            layout,
            switch_cores: busy.sum(),
            carried: shares.iter().map(|(share, _)| share).sum::<f64>() / shares.len() as f64,
            flows,
        }
    }
}

/// The max-min fair share of its offered load that each chain gets, and what keeps it from more.
fn fill(demands: &[Demand]) -> Vec<(f64, Option<Part>)> {
    let mut settled = vec![None; demands.len()];
    let mut spare = [1.0; SHARED.len()];
    loop {
        let rising: Vec<_> = (0..demands.len()).filter(|&nth| settled[nth].is_none()).collect();
        // The share at which each shared part would be full, if all that still rise had it.
        let full: [f64; SHARED.len()] = std::array::from_fn(|part| {
            let load = |&nth: &usize| demands[nth].shared[part] * demands[nth].offered;
            f64::max(spare[part], 0.0) / rising.iter().map(load).sum::<f64>()
        });
        let limit = |nth: usize| {
            let Demand { shared, own: (seconds, own), offered } = demands[nth];
            let needed = (0..SHARED.len()).filter(|&part| shared[part] > 0.0);
            let shared = needed.map(|part| (full[part], Some(SHARED[part])));
            let limits = [(1.0 / (seconds * offered), Some(own))].into_iter().chain(shared);
            limits.fold((1.0, None), |least, next| if next.0 < least.0 { next } else { least })
        };
        let Some(level) = rising.iter().map(|&nth| limit(nth).0).reduce(f64::min) else {
            return settled.into_iter().flatten().collect();
        };
        for &nth in rising.iter().filter(|&&nth| limit(nth).0 <= level) {
            settled[nth] = Some(limit(nth));
            for (spare, seconds) in spare.iter_mut().zip(demands[nth].shared) {
                *spare -= seconds * level * demands[nth].offered;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bottleneck(hardware: &Hardware, layout: Layout, chain: Chain) -> Option<Part> {
        hardware.predict(layout, &[chain]).flows[0].bottleneck
    }

    #[test]
    fn each_part_is_the_bottleneck_where_it_should_be() {
        let host = Hardware::reference();
        let one_core = Hardware { cores: 1, ..host.clone() };
        assert_eq!(bottleneck(&host, Layout::Vf, Chain::new(1, 1518)), Some(Part::Wire));
        assert_eq!(bottleneck(&host, Layout::Vf, Chain::new(1, 64)), Some(Part::Guest));
        assert_eq!(bottleneck(&host, Layout::Vf, Chain::new(4, 64)), Some(Part::Card));
        assert_eq!(bottleneck(&host, Layout::Vf, Chain::new(4, 1518)), Some(Part::Pcie));
        assert_eq!(bottleneck(&host, Layout::Switch, Chain::new(4, 64)), Some(Part::Port));
        assert_eq!(bottleneck(&one_core, Layout::Switch, Chain::new(4, 64)), Some(Part::Cores));
        assert_eq!(bottleneck(&host, Layout::Switch, Chain::new(4, 64).load(1e6)), None);
    }

    #[test]
    fn a_faster_pcie_link_carries_a_chain_of_vfs_that_much_faster() {
        let rate = |pcie_generation| {
            let host = Hardware { pcie_generation, ..Hardware::reference() };
            host.predict(Layout::Vf, &[Chain::new(6, 1518)]).flows[0].frames_per_second
        };
        assert!((rate(4) / rate(3) - 2.0).abs() < 1e-9);
    }

    #[test]
    fn a_chain_that_needs_no_switch_gets_what_a_starved_one_leaves() {
        let host = Hardware { cores: 1, ..Hardware::reference() };
        let advice = host.advise(&[Chain::new(1, 1518), Chain::new(6, 1518)]).unwrap();
        let [short, long] = advice.predictions[2].flows[..] else { panic!() };
        assert_eq!((short.bottleneck, long.bottleneck), (Some(Part::Wire), Some(Part::Cores)));
        let on_wire = (short.frames_per_second + long.frames_per_second) * 1538.0 * 8.0;
        assert!((on_wire / 40e9 - 1.0).abs() < 1e-9);
        assert_eq!(advice.best, Layout::Mixed);
    }

    #[test]
    fn a_load_that_the_switch_carries_keeps_the_guests_migratable() {
        let best =
            |load| Hardware::reference().advise(&[Chain::new(1, 64).load(load)]).unwrap().best;
        assert_eq!((best(1e6), best(15e6)), (Layout::Switch, Layout::Vf));
    }

    #[test]
    fn nonsense_is_refused() {
        let host = Hardware::reference();
        for chain in [Chain::new(0, 64), Chain::new(1, 63), Chain::new(1, 64).load(f64::NAN)] {
            assert!(host.advise(&[chain]).is_err());
        }
        assert!(host.advise(&[]).is_err());
        assert!(Hardware { pcie_generation: 0, ..host }.advise(&[Chain::new(1, 64)]).is_err());
    }
}
