//! Speeds drift by a fifth within a minute, so lanes take short turns and are compared
//! round by round.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::race::{Lane, Sample};

const TURN: Duration = Duration::from_millis(50);
/// These do not count. They create the flows, and let them reach the fast path.
const FIRST_TURNS: usize = 5;

/// Each lane's name and samples, one for each round.
pub type Results = Vec<(&'static str, Vec<Sample>)>;

pub fn interleave(lanes: &mut [Lane], rounds: u16) -> Result<Results> {
    for lane in &mut *lanes {
        (0..FIRST_TURNS).try_for_each(|_| (lane.run)(TURN).context(lane.name).map(drop))?;
    }
    let mut results: Results = lanes.iter().map(|lane| (lane.name, Vec::new())).collect();
    let mut order: Vec<_> = lanes.iter_mut().zip(&mut results).collect();
    for _ in 0..rounds {
        for (lane, (name, samples)) in &mut order {
            samples.push((lane.run)(TURN).context(*name)?);
        }
        // So that each follows its rival as often as it leads.
        order.reverse();
    }
    Ok(results)
}

/// The median, and the quartiles around it.
#[derive(Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of_rates(samples: &[Sample]) -> Self {
        Self::of(samples.iter().map(|sample| sample.rate()).collect())
    }

    pub fn of_ratios(samples: &[Sample], rivals: &[Sample]) -> Self {
        Self::of(
            samples
                .iter()
                .zip(rivals)
                .map(|(own, rival)| own.rate() / rival.rate())
                .collect(),
        )
    }

    pub fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let quartile = |n: usize| {
            let quarters = (values.len() - 1) * n;
            values[quarters / 4].midpoint(values[quarters.div_ceil(4)])
        };
        Self {
            low: quartile(1),
            median: quartile(2),
            high: quartile(3),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples<const N: usize>(rates: [u32; N]) -> [Sample; N] {
        rates.map(|n| Sample {
            offered: n,
            completed: n,
            elapsed: Duration::from_secs(1),
            p99: None,
        })
    }

    #[test]
    fn drift_that_hits_both_lanes_cancels_out() {
        let spread = Spread::of_ratios(&samples([200, 120, 400]), &samples([100, 60, 200]));
        assert_eq!(
            spread,
            Spread {
                low: 2.0,
                median: 2.0,
                high: 2.0
            }
        );
    }

    #[test]
    fn an_outlier_moves_no_quartile() {
        let spread = Spread::of_rates(&samples([30, 9000, 10, 40, 20]));
        assert_eq!(
            spread,
            Spread {
                low: 20.0,
                median: 30.0,
                high: 40.0
            }
        );
    }
}
