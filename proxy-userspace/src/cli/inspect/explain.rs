//! `sluice explain`: what would become of a new flow. The result is that of a program which runs
//! the datapath's own code over the maps. Only a client's affinity comes from the nftables table.

mod path;
mod question;
mod words;

use std::{io::Write, net::SocketAddr};

use anyhow::{Context as _, Result, ensure};
use aya::programs::{SchedClassifier, TestRun as _, TestRunOptions};
use bytemuck::{bytes_of, pod_read_unaligned};
use proxy_common::{
    counter::Counter,
    net::{Address, L4Addr},
    node::{AddressRole, LOOPBACK},
    observe::Explanation,
    service::{BackendKey, ClientKind, ClientPolicy, EndpointState, ServiceId, Slot},
};
use serde::Serialize;

pub use self::question::Question;
use super::{
    backends::{PassedOver, in_effect},
    full_name,
    output::{self, Format, Tone, printable},
};
use crate::{
    bpf::{maps::Maps, pins, programs},
    linux::route,
    model::{self, with_port},
    nat::affinity,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    protocol: String,
    client: SocketAddr,
    client_kind: &'static str,
    device: String,
    frontend: SocketAddr,
    /// These three are null if no frontend matches.
    service: Option<String>,
    port_name: Option<String>,
    kind: Option<&'static str>,
    /// `served`, `refused`, `dropped` or `ignored`.
    outcome: &'static str,
    /// Most often the name of a counter.
    reason: Option<&'static str>,
    /// Null unless it is served.
    served: Option<Served>,
    endpoints: Vec<Endpoint>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Served {
    algorithm: &'static str,
    backend: SocketAddr,
    /// Whether the client sticks to this backend already.
    by_affinity: bool,
    source_nat: bool,
    path: &'static str,
    path_detail: String,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    backend: SocketAddr,
    /// Null for one that is eligible.
    excluded_because: Option<&'static str>,
    passed_over: Option<PassedOver>,
}

/// Returns whether every flow that was asked about would be served.
pub fn print(maps: &Maps, question: &Question, out: &mut dyn Write) -> Result<bool> {
    let pin = pins::programs().join(programs::EXPLAIN);
    let program = SchedClassifier::from_pin(&pin).with_context(|| {
        let pin = pin.display();
        format!("opening {pin}, which the agent pins after its first sync: see its log")
    })?;
    let reports = (question.flows(maps)?.iter())
        .map(|asked| report(maps, run(&program, asked)?))
        .collect::<Result<Vec<_>>>()?;
    match question.output.format {
        Format::Json => output::json(&reports, out)?,
        Format::Table => {
            for (index, report) in reports.iter().enumerate() {
                write!(out, "{}", if index == 0 { "" } else { "\n" })?;
                report.print(out)?;
            }
        }
    }
    Ok(reports.iter().all(|report| report.served.is_some()))
}

fn run(program: &SchedClassifier, asked: &Explanation) -> Result<Explanation> {
    let frame = [&[0; Explanation::OFFSET], bytes_of(asked)].concat();
    let mut answer = vec![0; frame.len()];
    let options = TestRunOptions {
        data_in: Some(&frame),
        data_out: Some(&mut answer),
        ..TestRunOptions::default()
    };
    let result = program.test_run(options).context("asking the programs")?;
    ensure!(
        result.data_size_out as usize == frame.len(),
        "the pinned program is of another version of Sluice"
    );
    Ok(pod_read_unaligned(&answer[Explanation::OFFSET..]))
}

/// Gives the flow the backend that its client sticks to. Returns whether there is one.
fn follow_affinity(maps: &Maps, it: &mut Explanation) -> Result<bool> {
    let id = it.frontend.service;
    let service = maps.services.get(&id)?.filter(|it| it.affinity > 0);
    let Some((service, name)) = service.zip(maps.service_names.get(&id)?) else {
        return Ok(false);
    };
    let (start, length) = service.set(it.policy);
    let mut backends = Vec::<L4Addr>::new();
    for index in start..start.saturating_add(length) {
        backends.extend(maps.backends.get(&Slot {
            service: id,
            generation: service.generation,
            index,
        })?);
    }
    let port = model::route::full_name(&name);
    let Some(backend) = affinity::find(&port, it.key.source, &backends)? else {
        return Ok(false);
    };
    // The program has settled these for its own pick.
    let mut masquerades = it.policy.contains(ClientPolicy::MASQUERADE);
    (it.backend, it.relay) = (backend, Address::default());
    if it.policy.contains(ClientPolicy::DIRECT_RETURN) {
        let member = BackendKey::new(id, backend.address, backend.port);
        let state = maps.endpoints.get(&member)?.unwrap_or_default();
        if maps.settings()?.obstacles.is_empty() {
            it.relay = maps.homes.get(&member)?.unwrap_or_default();
        }
        masquerades &=
            it.relay == Address::default() && !state.contains(EndpointState::ON_THIS_NODE);
    }
    it.is_masqueraded = (masquerades || backend.address == it.key.source).into();
    Ok(true)
}

fn report(maps: &Maps, mut it: Explanation) -> Result<Report> {
    let id = it.frontend.service;
    let name = maps.service_names.get(&id)?;
    let (outcome, reason) = verdict(maps, &it)?;
    let mut served = None;
    if reason.is_none() {
        let by_affinity = follow_affinity(maps, &mut it)?;
        let (path, path_detail) = path::of(maps, &it)?;
        served = Some(Served {
            algorithm: maps.services.get(&id)?.unwrap_or_default().algorithm.name(),
            backend: it.backend.addr(),
            by_affinity,
            source_nat: it.is_masqueraded != 0,
            path,
            path_detail,
        });
    }
    let mut endpoints = Vec::new();
    maps.endpoints.scan(|member: &BackendKey, state| {
        endpoints.extend((member.service == id).then(|| Endpoint {
            backend: SocketAddr::new(member.address.ip(), member.port),
            excluded_because: words::exclusion(in_effect(*state), it.policy),
            passed_over: PassedOver::of(in_effect(*state)),
        }));
        Ok(())
    })?;
    endpoints.sort();
    let device = nix::net::if_::if_indextoname(it.device).unwrap_or_default();
    Ok(Report {
        protocol: it.key.protocol.to_string(),
        client: it.key.from().addr(),
        client_kind: match it.client {
            ClientKind::POD => "pod",
            ClientKind::HOST => "host",
            _ => "outside",
        },
        device: device.to_string_lossy().into_owned(),
        frontend: it.key.to().addr(),
        service: name.as_ref().map(full_name),
        port_name: name.map(|name| name.port_name.as_str().to_owned()),
        kind: name.map(|_| it.frontend.kind.name()),
        outcome,
        reason,
        served,
        endpoints,
    })
}

/// The program's own, unless the host could not even send the packet.
fn verdict(maps: &Maps, it: &Explanation) -> Result<(&'static str, Option<&'static str>)> {
    let of_counter = |counter: Counter| (output::outcome(counter), Some(counter.name()));
    if it.frontend.service == ServiceId::NONE && it.stopped == 0 {
        return Ok(("ignored", Some(words::NO_FRONTEND)));
    }
    let role = maps.addresses.get(&it.key.destination)?.unwrap_or_default();
    if it.device == LOOPBACK
        && role.contains(AddressRole::CLUSTER_IP)
        && route::to(it.key.destination.ip())?.is_none()
    {
        return Ok(("refused", Some(words::NO_HOST_ROUTE)));
    }
    let Some(index) = it.stopped.checked_sub(1) else {
        return Ok(("served", None));
    };
    let counter = Counter::from_index(index.into());
    Ok(counter.map_or(("dropped", Some("unknown")), of_counter))
}

impl Report {
    fn print(&self, out: &mut dyn Write) -> Result<()> {
        let mut line = |label: &str, text: &str| writeln!(out, "{label:<12}{text}");
        let (protocol, client, frontend) = (&self.protocol, self.client, self.frontend);
        let client = match client.port() {
            0 => client.ip().to_string(),
            _ => client.to_string(),
        };
        line("Flow:", &format!("{protocol} from {client} to {frontend}"))?;
        let device = printable(&self.device);
        line("Client:", &format!("{}, by {device}", self.client_kind))?;
        if let (Some(service), Some(port), Some(kind)) = (&self.service, &self.port_name, self.kind)
        {
            let service = printable(&with_port(service, port));
            line("Frontend:", &format!("{kind} of {service}"))?;
        }
        if let Some(served) = &self.served {
            let backend = served.backend;
            let algorithm = if served.by_affinity {
                "session affinity"
            } else {
                served.algorithm
            };
            let outcome = Tone::Good.paint(self.outcome);
            line("Verdict:", &format!("{outcome} by {backend} ({algorithm})"))?;
            let source = if served.source_nat {
                "yes, to the address of the device that it leaves by"
            } else {
                "none by Sluice"
            };
            line("Source NAT:", source)?;
            line("Path:", &printable(&served.path_detail))?;
        } else {
            let (outcome, reason) = (Tone::Bad.paint(self.outcome), self.reason.unwrap_or(""));
            let advice = words::advice(reason);
            line("Verdict:", &format!("{outcome} ({reason}): {advice}"))?;
        }
        for (index, endpoint) in self.endpoints.iter().enumerate() {
            let standing = match endpoint.excluded_because {
                None => "is eligible".to_owned(),
                Some(reason) => format!("is excluded: {reason}"),
            };
            let detail = endpoint.passed_over.map(|it| format!(" ({it})"));
            let standing = standing + &detail.unwrap_or_default();
            let label = if index == 0 { "Endpoints:" } else { "" };
            line(label, &format!("{} {standing}", endpoint.backend))?;
        }
        Ok(())
    }
}
