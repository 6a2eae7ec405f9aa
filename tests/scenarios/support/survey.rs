//! Dials many paths at once, so that a failure shows every path that is wrong.

use std::{net::SocketAddr, thread};

use anyhow::{Result, ensure};
use lab::{Frontend, Lab, Machine, Protocol, Service};

/// One way from a client to a Service.
pub struct Path<'a> {
    pub client: &'a Machine,
    pub protocol: Protocol,
    pub to: SocketAddr,
    frontend: Frontend,
}

/// Runs `check` on every frontend of `service` that `clients` can dial, over TCP and UDP.
pub fn survey(
    lab: &Lab,
    clients: &[&Machine],
    service: &Service,
    check: impl Fn(&Path) -> Result<()> + Sync,
) -> Result<()> {
    let mut paths = Vec::new();
    for &client in clients {
        for frontend in lab.frontends_for(client) {
            let to = service.at(frontend);
            paths.extend(Protocol::BOTH.map(|protocol| Path {
                client,
                protocol,
                to,
                frontend,
            }));
        }
    }
    all_of(&paths, |path| {
        let Path {
            client,
            protocol,
            to,
            frontend,
        } = path;
        check(path).map_err(|error| {
            error.context(format!(
                "{client} → {} {frontend:?} {protocol} {to}",
                service.name()
            ))
        })
    })
}

/// Fails unless `backend` answers `clients` on every frontend of `service`.
pub fn all_reach(
    lab: &Lab,
    clients: &[&Machine],
    service: &Service,
    backend: &Machine,
) -> Result<()> {
    survey(lab, clients, service, |path| {
        path.client
            .dial(path.protocol, path.to)?
            .answered_by(backend)
            .map(drop)
    })
}

/// Checks all `cases` side by side, and reports each that fails.
pub fn all_of<T: Sync>(cases: &[T], check: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let failures: Vec<_> = thread::scope(|scope| {
        let checks: Vec<_> = cases
            .iter()
            .map(|case| scope.spawn(|| check(case)))
            .collect();
        let results = checks
            .into_iter()
            .map(|check| check.join().expect("a check panicked"));
        results
            .filter_map(Result::err)
            .map(|error| format!("{error:#}"))
            .collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
