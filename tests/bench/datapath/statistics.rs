//! Each program's time for a packet, by the kernel's own statistics.
//!
//! Keeping them costs two readings of the clock for each packet, which the figures partly include.
//! So they are on only here, and in no race.

use std::{fs, time::Duration};

use anyhow::{Context, Result};
use aya::{
    programs::ProgramInfo,
    sys::{Stats, enable_stats},
};
use lab::Node;

use crate::{cores, race::Lane, report::table};

pub const TITLE: &str = "Time in the programs";

pub fn print(loads: Vec<(&Node, Lane)>) -> Result<()> {
    let mut table = table(&["Lane", "Program", "Runs for each piece of work", "ns a run"]);
    let _while_this_is_open = enable_stats(Stats::RunTime).context("enabling BPF statistics")?;
    for (node, mut lane) in loads {
        let before = read(node)?;
        let sample = cores::on_core(0, || (lane.run)(Duration::from_secs(1)))?;
        for ((name, runs, time), (_, runs_before, time_before)) in
            read(node)?.into_iter().zip(before)
        {
            let runs = u32::try_from(runs - runs_before)?;
            let each = f64::from(runs) / f64::from(sample.completed);
            if each >= 0.01 {
                table.add_row([
                    lane.name.to_owned(),
                    name,
                    format!("{each:.2}"),
                    (time.saturating_sub(time_before) / runs)
                        .as_nanos()
                        .to_string(),
                ]);
            }
        }
    }
    println!("### {TITLE}\n\n{table}\n");
    Ok(())
}

fn read(node: &Node) -> Result<Vec<(String, u64, Duration)>> {
    node.enter(|| {
        let mut programs = Vec::new();
        for pin in fs::read_dir("/sys/fs/bpf/sluice/programs")? {
            let (name, info) =
                pin.map(|pin| (pin.file_name(), ProgramInfo::from_pin(pin.path())))?;
            let info = info?;
            programs.push((
                name.display().to_string(),
                info.run_count(),
                info.run_time(),
            ));
        }
        programs.sort();
        Ok(programs)
    })
}
