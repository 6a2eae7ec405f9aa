//! Cuts a case down to what it takes to show a difference.

use std::{fmt, iter, slice};

use anyhow::Result;

use crate::{
    case::Case,
    path::Path,
    referee::{Difference, Referee},
};

/// A case that no single cut leaves showing its difference.
pub struct Smallest {
    pub case: Case,
    pub difference: Difference,
}

/// Starts from the plainest of the `cases` that show one of the `differences`, if any does.
///
/// Each round plays many candidates in one batch: every cut alone, then those that kept the
/// difference together, or half of them, and so on.
pub fn shrink(
    referee: &Referee,
    cases: &[Case],
    differences: Vec<Difference>,
) -> Result<Option<Smallest>> {
    let showing = |found: &Difference| cases[found.case].clone().up_to(found.steps.len() - 1);
    let plainest = differences
        .into_iter()
        .min_by_key(|found| showing(found).cuts().len());
    let Some(mut difference) = plainest else {
        return Ok(None);
    };
    let original = difference.path;
    let is_alike = |path: &Path| (path.client, path.door) == (original.client, original.door);
    let mut case = showing(&difference);
    loop {
        let cuts = case.cuts();
        let alone = cuts.iter().map(|cut| case.with(slice::from_ref(cut)));
        let found = referee.play(&alone.collect::<Vec<_>>(), is_alike)?;
        let harmless = cuts.into_iter().enumerate();
        let harmless = harmless.filter(|(n, _)| found.iter().any(|found| found.case == *n));
        let harmless: Vec<_> = harmless.map(|(_, cut)| cut).collect();

        let heights = iter::successors(Some(harmless.len()), |height| Some(height / 2));
        let piled = heights
            .take_while(|&height| height > 0)
            .map(|n| case.with(&harmless[..n]));
        let mut piled: Vec<_> = piled.collect();
        let found = referee.play(&piled, is_alike)?.into_iter();
        let Some(best) = found.min_by_key(|found| found.case) else {
            return Ok(Some(Smallest { case, difference }));
        };
        case = piled.swap_remove(best.case).up_to(best.steps.len() - 1);
        difference = best;
    }
}

/// The manifests are YAML documents, for `kubectl apply` or `--manifests`.
impl fmt::Display for Smallest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.difference)?;
        let titles = ["with these objects", "after they were changed to these"];
        for (title, step) in titles.iter().zip(&self.difference.steps) {
            writeln!(f, "# Case {}, {title}:", self.case.seed)?;
            step.objects()
                .try_for_each(|object| writeln!(f, "---\n{object}"))?;
        }
        Ok(())
    }
}
