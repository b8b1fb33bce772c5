//! The model against section 5.1 of Patrick Kutch and Brian Johnson's "SR-IOV for NFV Solutions:
//! Practical Considerations and Thoughts" (Intel technical brief, February 2017).
//!
//! Their figures are the millions of frames a second that all the VMs send together. North/south,
//! each VM is a chain of its own. East/west, they form one.

use super::{Chain, Cost, Hardware, Layout};

const SIZES: [u16; 6] = [64, 128, 256, 512, 1024, 1518];
const FITTED_SIZES: [u16; 3] = [64, 256, 1024];

/// By frame size, for 1 to 8 VMs.
#[rustfmt::skip]
const NORTH_SOUTH: [[[f64; 8]; 6]; 2] = [
    [
        [20.60, 33.10, 32.99, 33.00, 32.80, 32.04, 31.39, 31.71],
        [20.09, 31.92, 31.86, 31.80, 31.79, 31.83, 31.90, 31.48],
        [12.60, 18.09, 18.09, 18.09, 18.07, 18.07, 18.09, 18.08],
        [ 8.08,  9.38,  9.39,  9.39,  9.38,  9.37,  9.37,  9.36],
        [ 4.77,  4.79,  4.77,  4.80,  4.80,  4.79,  4.77,  4.80],
        [ 3.15,  3.24,  3.24,  3.25,  3.25,  3.24,  3.23,  3.27],
    ],
    [
        [ 7.07, 14.25, 14.30, 13.46, 12.67, 12.00, 10.92, 10.50],
        [ 6.84, 13.87, 13.86, 13.00, 12.26, 11.59, 10.44, 10.08],
        [ 6.51, 13.23, 12.46, 10.19, 11.66, 11.09, 10.03,  9.65],
        [ 5.44,  8.66,  8.31,  7.15,  8.33,  7.52,  8.26,  7.64],
        [ 4.35,  4.23,  4.27,  4.21,  4.47,  4.45,  4.33,  4.38],
        [ 2.87,  2.94,  2.93,  2.82,  2.95,  2.92,  2.94,  2.94],
    ],
];

/// For 2 to 8 VMs.
#[rustfmt::skip]
const EAST_WEST: [[[f64; 7]; 6]; 2] = [
    [
        [16.90, 17.70, 16.60, 17.80, 17.80, 16.40, 18.98],
        [20.16, 20.12, 20.18, 20.14, 20.01, 20.56, 18.80],
        [16.88, 17.28, 17.22, 17.12, 17.32, 17.71, 17.30],
        [ 9.16,  9.24,  8.99,  9.35,  9.00,  9.18,  8.97],
        [ 5.34,  5.44,  5.35,  5.48,  5.46,  5.34,  5.36],
        [ 3.56,  3.60,  3.64,  3.55,  3.49,  3.64,  3.61],
    ],
    [
        [10.36, 15.56, 20.77, 25.97, 30.96, 36.20, 41.46],
        [ 9.86, 14.90, 19.86, 24.83, 29.58, 34.42, 39.38],
        [ 9.10, 13.80, 18.34, 22.91, 27.36, 31.81, 36.41],
        [ 7.82, 11.67, 15.53, 19.36, 23.01, 26.70, 30.40],
        [ 6.12,  8.86, 11.79, 14.78, 17.74, 20.20, 23.30],
        [ 4.73,  6.84,  9.11, 11.53, 13.75, 15.70, 17.73],
    ],
];

/// The tables above come in this order.
const LAYOUTS: [Layout; 2] = [Layout::Vf, Layout::Switch];

/// One experiment, as it came out in each layout.
struct Trial {
    chains: Vec<Chain>,
    measured: [f64; 2],
}

impl Trial {
    fn all() -> Vec<Self> {
        let mut trials = Vec::new();
        for (row, size) in SIZES.into_iter().enumerate() {
            trials.extend((0..8).map(|column| Self {
                chains: vec![Chain::new(1, size); column + 1],
                measured: NORTH_SOUTH.map(|table| table[row][column]),
            }));
            trials.extend((0..7).zip(2..).map(|(column, vms)| Self {
                chains: vec![Chain::new(vms, size)],
                measured: EAST_WEST.map(|table| table[row][column]),
            }));
        }
        trials
    }

    fn is_fitted(&self) -> bool {
        FITTED_SIZES.contains(&self.chains[0].frame)
    }

    /// Predicted over measured.
    fn ratios(&self, hardware: &Hardware) -> [f64; 2] {
        [0, 1].map(|nth| {
            let flows = hardware.predict(LAYOUTS[nth], &self.chains).flows;
            let through: f64 = flows.iter().map(|flow| flow.frames_per_second).sum();
            through * f64::from(self.chains[0].vms) / 1e6 / self.measured[nth]
        })
    }
}

/// What the brief does not state.
fn unknowns(hardware: &mut Hardware) -> Vec<&mut f64> {
    let Hardware { guest, between_guests, from_wire, to_wire, .. } = hardware;
    let costs = [guest, between_guests, from_wire, to_wire];
    let costs = costs.into_iter().flat_map(|Cost { per_frame, per_byte }| [per_frame, per_byte]);
    let card = [&mut hardware.packet_rate, &mut hardware.loopback];
    costs.chain(card).chain([&mut hardware.pcie_efficiency, &mut hardware.pcie_overhead]).collect()
}

/// Least squares of the logarithms, by a search along each parameter in turn, from round guesses.
fn fit(trials: &[Trial]) -> Hardware {
    let loss = |hardware: &Hardware| -> f64 {
        trials.iter().flat_map(|it| it.ratios(hardware)).map(|ratio| ratio.ln().powi(2)).sum()
    };
    let mut best = Hardware::reference();
    let guesses = [50.0, 0.1, 100.0, 0.1, 100.0, 0.1, 100.0, 0.1, 39.0, 1.0, 0.8, 64.0];
    unknowns(&mut best).into_iter().zip(guesses).for_each(|(unknown, guess)| *unknown = guess);
    let (mut least, mut step) = (loss(&best), 0.2);
    while step > 0.002 {
        let before = least;
        for (nth, factor) in (0..guesses.len()).flat_map(|n| [(n, 1.0 + step), (n, 1.0 - step)]) {
            let mut next = best.clone();
            *unknowns(&mut next)[nth] *= factor;
            let loss = loss(&next);
            if loss < least {
                (best, least) = (next, loss);
            }
        }
        if least > before * 0.9999 {
            step /= 2.0;
        }
    }
    best
}

/// The median and the worst relative error.
fn errors<'a>(hardware: &Hardware, trials: impl IntoIterator<Item = &'a Trial>) -> (f64, f64) {
    let ratios = trials.into_iter().flat_map(|trial| trial.ratios(hardware));
    let mut errors: Vec<_> = ratios.map(|ratio| (ratio - 1.0).abs()).collect();
    errors.sort_by(f64::total_cmp);
    (errors[errors.len() / 2], errors[errors.len() - 1])
}

#[test]
fn the_reference_is_the_fit_to_three_frame_sizes_and_predicts_the_other_three() {
    let (fitted, held_out): (Vec<_>, Vec<_>) = Trial::all().into_iter().partition(Trial::is_fitted);
    let (mut found, mut shipped) = (fit(&fitted), Hardware::reference());
    println!("{found:#?}");
    for (rows, trials) in [("fitted", &fitted), ("held-out", &held_out), ("all", &Trial::all())] {
        let (median, worst) = errors(&shipped, trials);
        println!("{rows} rows: median error {:.1}%, worst {:.1}%", median * 100.0, worst * 100.0);
        assert!(median < 0.15);
    }
    for (found, shipped) in unknowns(&mut found).into_iter().zip(unknowns(&mut shipped)) {
        assert!((*found / *shipped - 1.0).abs() < 0.02, "the fit has {found}, not {shipped}");
    }
}

#[test]
fn the_advice_is_the_published_winner_wherever_that_won_by_15_percent() {
    let mut clear = 0;
    for Trial { chains, measured: [vf, switch] } in Trial::all() {
        if vf.max(switch) > 1.15 * vf.min(switch) {
            let winner = if vf > switch { Layout::Vf } else { Layout::Switch };
            assert_eq!(Hardware::reference().advise(&chains).unwrap().best, winner, "{chains:?}");
            clear += 1;
        }
    }
    println!("{clear} clear winners");
    assert!(clear > 60);
}
