//! Speeds drift by a fifth within a minute, so contenders take short turns and are compared
//! round by round.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};

use crate::contender::{Contender, Target};

pub const SLICE: Duration = Duration::from_millis(150);

pub trait Workload: Sized {
    const DESCRIPTION: &str;
    const TARGETS: &[Target];

    /// Brings up every contender, each on a node of its own.
    fn set_up(contenders: &[Contender]) -> Result<Self>;

    fn run(&mut self, contender: Contender, duration: Duration) -> Result<Sample>;
}

/// What one turn achieved.
#[derive(Clone, Copy)]
pub struct Sample {
    pub offered: u32,
    pub completed: u32,
    pub elapsed: Duration,
}

impl Sample {
    pub fn rate(self) -> f64 {
        f64::from(self.completed) / self.elapsed.as_secs_f64()
    }
}

/// Each contender's samples, one for each round.
pub type Results = BTreeMap<Contender, Vec<Sample>>;

pub fn interleave(
    workload: &mut impl Workload,
    contenders: &[Contender],
    rounds: usize,
) -> Result<Results> {
    let mut turn = |contender| {
        workload
            .run(contender, SLICE)
            .with_context(|| format!("{contender}"))
    };
    // A first turn, which does not count, creates the flows.
    for &contender in contenders {
        turn(contender)?;
    }
    let (mut results, mut order) = (Results::new(), contenders.to_vec());
    for _ in 0..rounds {
        for &contender in &order {
            results.entry(contender).or_default().push(turn(contender)?);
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

    fn of(mut values: Vec<f64>) -> Self {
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
        })
    }

    #[test]
    fn drift_that_hits_both_contenders_cancels_out() {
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
