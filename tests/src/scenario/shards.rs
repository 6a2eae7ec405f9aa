//! Plays scenarios in several labs at once. Each is a process, with namespaces of its own.

use std::{
    cmp::Reverse,
    env,
    io::{self, Write as _},
    num::NonZero,
    process::{Command, ExitCode},
    thread,
};

use anyhow::{Context, Result};

/// Which shard a process plays, counted from 0.
const SHARD: &str = "LAB_SHARD";
/// Overrides the number of labs.
const JOBS: &str = "LAB_JOBS";
const MOST_JOBS: usize = 4;
/// A lab takes some seconds to start.
const LEAST_TESTS_PER_JOB: usize = 60;

pub struct Shards {
    count: usize,
    /// `None` in the process that starts the others.
    own: Option<usize>,
}

impl Shards {
    pub fn for_tests(tests: usize) -> Self {
        let number = |name| env::var(name).ok()?.parse().ok();
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        // A lab spends half of its time waiting.
        let most = MOST_JOBS.min(cores + 1);
        let count = number(JOBS).unwrap_or(most.min(tests / LEAST_TESTS_PER_JOB));
        Self {
            count: count.max(1),
            own: number(SHARD).or((count <= 1).then_some(0)),
        }
    }

    /// This process's share of `groups`, unless it is to [start](Self::start_all) the others. Each
    /// group comes with its cost.
    pub fn share<T>(&self, mut groups: Vec<(usize, Vec<T>)>) -> Option<Vec<T>> {
        groups.sort_by_key(|&(cost, _)| Reverse(cost));
        let mut shares: Vec<_> = (0..self.count).map(|_| (0, Vec::new())).collect();
        for (cost, group) in groups {
            let (total, share) = shares.iter_mut().min_by_key(|(total, _)| *total)?;
            *total += cost;
            share.extend(group);
        }
        Some(shares.into_iter().nth(self.own?)?.1)
    }

    /// Each lab's report is printed whole, once it has ended.
    pub fn start_all(&self) -> Result<ExitCode> {
        eprintln!("playing in {} labs at once", self.count);
        let play = |shard: usize| -> Result<bool> {
            let output = Command::new(env::current_exe()?)
                .args(env::args_os().skip(1))
                .env(SHARD, shard.to_string())
                .env(JOBS, self.count.to_string())
                .output()
                .context("starting a lab")?;
            io::stdout().write_all(&[output.stdout, output.stderr].concat())?;
            Ok(output.status.success())
        };
        let passed: Result<Vec<_>> = thread::scope(|scope| {
            let labs: Vec<_> = (0..self.count)
                .map(|shard| scope.spawn(move || play(shard)))
                .collect();
            labs.into_iter()
                .map(|lab| lab.join().expect("waiting never panics"))
                .collect()
        });
        Ok(ExitCode::from(u8::from(passed?.contains(&false))))
    }
}
