//! How long pods take to start and to go, on a node with Sluice and on one with kube-proxy.
//!
//! The kernel waits for an RCU grace period for each TCX hook of a device that it deletes.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};

use crate::{cluster::Cluster, moves::Move, node::Node};

/// How many pods, and in how many rounds.
const SIZES: [(usize, usize); 2] = [(1, 9), (50, 3)];
const MOST_SLOWDOWN: f64 = 1.5;
const PODS: &str = "pods --selector=app=batch";

pub fn is_not_slowed_much(cluster: &Cluster) -> Result<()> {
    Move::prepare(cluster, &["iptables"; 2])?.canary()?;
    println!("Seconds, as the median and the range of the rounds");
    println!("{:<18}{:<24}kube-proxy", "", "Sluice");
    for (pods, rounds) in SIZES {
        let mut times = [Vec::new(), Vec::new()];
        for round in 0..rounds {
            for node in [round % 2, 1 - round % 2] {
                times[node].push(start_and_delete(cluster, node, pods)?);
            }
        }
        for (phase, name) in ["running", "gone"].into_iter().enumerate() {
            let spreads = times.each_ref().map(|times| {
                let mut times: Vec<_> = times.iter().map(|it| it[phase]).collect();
                times.sort_by(f64::total_cmp);
                [times[rounds / 2], times[0], times[rounds - 1]]
            });
            let [ours, theirs] = spreads
                .map(|[median, least, most]| format!("{median:.2} ({least:.2} to {most:.2})"));
            println!("{:<18}{ours:<24}{theirs}", format!("{pods} {name}"));
            // The kubelet looks at its containers once a second.
            ensure!(
                spreads[0][0] < spreads[1][0] * MOST_SLOWDOWN + 1.0,
                "that is too slow"
            );
        }
    }
    Ok(())
}

/// The seconds from `kubectl apply` until all run, and from `kubectl delete` until all are gone.
fn start_and_delete(cluster: &Cluster, index: usize, count: usize) -> Result<[f64; 2]> {
    let node = &cluster.nodes[index];
    let mut watch = cluster.shell(&format!(
        r#"exec kubectl get {PODS} --watch --output-watch-events \
           --output='jsonpath={{.object.metadata.name}} {{.type}} {{.object.status.phase}}{{"\n"}}'"#
    ));
    let mut watch = watch.stdout(Stdio::piped()).spawn()?;
    let mut events = BufReader::new(watch.stdout.take().context("no output")?).lines();
    let mut time_until = |state: &str, cause: &dyn Fn() -> Result<()>| {
        let (start, mut pods) = (Instant::now(), BTreeSet::new());
        cause()?;
        for event in events.by_ref().map_while(Result::ok) {
            let pod = event.split_once(' ').filter(|(_, it)| it.contains(state));
            pods.extend(pod.map(|(name, _)| name.to_owned()));
            if pods.len() == count {
                return Ok(start.elapsed().as_secs_f64());
            }
        }
        bail!("only {} pods became {state}", pods.len())
    };

    let running = time_until("Running", &|| {
        cluster.apply(&batch(node, count).to_string())
    })?;
    if index == 0 {
        cluster.eventually("the programs are on the pods' devices", || {
            let links = fs::read_dir(node.path("/sys/fs/bpf/sluice/links"))?.count();
            ensure!(links > 2 * count, "there are {links} links");
            Ok(())
        })?;
    }
    let delete = format!("kubectl delete {PODS} --wait=false");
    let gone = time_until("DELETED", &|| cluster.run(&delete).map(drop))?;
    kill(Pid::from_raw(watch.id().try_into()?), Signal::SIGTERM)?;
    watch.wait()?;
    Ok([running, gone])
}

/// Pods that end at once when they are asked to.
fn batch(node: &Node, count: usize) -> Value {
    let pod = |index| {
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": format!("batch-{index}"), "labels": { "app": "batch" } },
            "spec": {
                "nodeName": node.name,
                "containers": [{ "name": "idle", "image": "localhost/workloads:lab" }],
            },
        })
    };
    json!({ "apiVersion": "v1", "kind": "List", "items": (0..count).map(pod).collect::<Value>() })
}
