//! Finds a kube-proxy that runs on this node.

use std::{
    fs,
    io::{Read as _, Write as _},
    net::{Ipv4Addr, SocketAddr, TcpStream},
    os::unix::fs::MetadataExt as _,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::{task::spawn_blocking, time::sleep};

const METRICS_PORT: u16 = 10249;
const PATIENCE: Duration = Duration::from_secs(1);

/// Says so, and how it is known. A pod sees no other's processes, but it shares their ports.
pub fn find() -> Option<String> {
    let by_process = process().map(|id| format!("kube-proxy is running as process {id}"));
    by_process.or_else(|| {
        answers_on_its_port()
            .map(|()| format!("kube-proxy is running, and answers on port {METRICS_PORT}"))
    })
}

/// Returns once one is found. A new kube-proxy takes some tenths of a second to ask for its ports.
pub async fn started() -> Result<()> {
    const SHORTEST_REST: Duration = Duration::from_millis(25);
    loop {
        let start = Instant::now();
        if spawn_blocking(find).await?.is_some() {
            return Ok(());
        }
        sleep(SHORTEST_REST.max(start.elapsed() * 2)).await;
    }
}

fn process() -> Option<u32> {
    // Each network namespace has its own file here. `ns/net` would take `CAP_SYS_PTRACE`.
    let network = |process: &Path| Some(fs::metadata(process.join("net/dev")).ok()?.ino());
    let ours = network(Path::new("/proc/self"))?;
    fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
        let (id, path) = (entry.file_name().to_str()?.parse().ok()?, entry.path());
        // Sluice can run under that name too, and keeps it so that `pgrep` and `pkill` find it.
        let is_kube_proxy = fs::read(path.join("comm")).ok()? == b"kube-proxy\n"
            && network(&path)? == ours
            && !has_sluices_threads(&path);
        (is_kube_proxy && id != std::process::id()).then_some(id)
    })
}

fn has_sluices_threads(process: &Path) -> bool {
    let threads = fs::read_dir(process.join("task")).into_iter().flatten();
    let mut names = threads.filter_map(|thread| fs::read(thread.ok()?.path().join("comm")).ok());
    names.any(|name| name == b"sync\n")
}

/// Kubernetes' own components have this page, and Sluice has not.
fn answers_on_its_port() -> Option<()> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, METRICS_PORT));
    let mut stream = TcpStream::connect_timeout(&address, PATIENCE).ok()?;
    stream.set_read_timeout(Some(PATIENCE)).ok()?;
    let request = b"GET /metrics/slis HTTP/1.0\r\n\r\n";
    stream.write_all(request).ok()?;
    let mut status = [0; b"HTTP/1.0 200".len()];
    stream.read_exact(&mut status).ok()?;
    status.ends_with(b" 200").then_some(())
}
