//! The agent's configuration, its access to the objects, and whether it could serve them all.

use anyhow::{Context as _, Result};

use super::{Check, Findings, Level, fast_path, warnings_or};
use crate::{
    cli::{
        as_agent::{self, AgentFlags, Objects},
        shadow::Plan,
    },
    config::{Config, Note},
    model::cluster::Cluster,
};

pub fn checks(flags: &AgentFlags) -> Vec<Check> {
    // Without flags, what fails may be no more than a guess at the agent's.
    let on_error = if flags.are_given {
        Level::Failure
    } else {
        Level::Warning
    };
    let mut config = match flags.config() {
        Ok(config) => config,
        Err(error) => return vec![("configuration", on_error, Err(error))],
    };
    let mut checks = vec![
        ("configuration", on_error, Ok(configuration(&config))),
        (
            "fast-path",
            Level::Warning,
            fast_path::check(config.fast_path),
        ),
    ];
    match as_agent::block_on(access(&mut config)) {
        Ok((cluster, findings)) => checks.extend([
            ("api", on_error, Ok(findings)),
            ("services", on_error, services(&config, cluster)),
        ]),
        Err(error) if flags.are_given => checks.push(("api", on_error, Err(error))),
        failed => {
            let failed = failed.context("give the agent's flags to have its access checked");
            checks.push(("api", on_error, failed.map(|(_, findings)| findings)));
        }
    }
    checks
}

fn configuration(config: &Config) -> Findings {
    let warnings = config.notes.iter().filter_map(|note| match note {
        Note::Warning(text) => Some(text.clone()),
        Note::Remark(_) => None,
    });
    let (mode, node) = (&config.mode, &config.rules.node_name);
    warnings_or(&format!("valid, for mode {mode} on {node}"), warnings)
}

async fn access(config: &mut Config) -> Result<(Cluster, Findings)> {
    let objects = Objects::open(config).await?;
    let cluster = objects.list_for_agent(config).await?;
    let is_mute = !objects.allows("create", "events.k8s.io", "events").await?;
    let warning = is_mute.then(|| {
        "these credentials may not create Events, so only the log would tell of a Service's problems"
            .to_owned()
    });
    let well = "the objects can be listed and watched";
    Ok((cluster, warnings_or(well, warning)))
}

fn services(config: &Config, cluster: Cluster) -> Result<Findings> {
    let well = format!("all {} can be served", cluster.service_names().count());
    // The node's addresses are read through the runtime.
    let plan = as_agent::block_on(async { Plan::new(config, cluster) })?;
    Ok(warnings_or(&well, plan.problems))
}
