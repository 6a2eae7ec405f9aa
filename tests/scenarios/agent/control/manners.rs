//! The agent treats an API server as client-go does. The server here is a mock that is too busy to
//! list Services, so the agent that asks it never takes the node over.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufRead as _, BufReader, Write as _},
    net::{SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use lab::{Lab, Scenario, address::API_SERVER, scratch, within};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use rustls::{ServerConfig, ServerConnection, StreamOwned, pki_types::PrivateKeyDer};
use serde_json::json;

use crate::support::operator::config_with;

/// Longer than the agent's own first pause.
const RETRY_AFTER: Duration = Duration::from_secs(2);

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::new(
        busy_self_signed_server_is_treated_as_by_client_go,
    )]
}

#[derive(Clone, Debug)]
struct Asked {
    at: Instant,
    head: String,
}

struct Mock {
    address: SocketAddr,
    certificate: String,
    asked: Arc<Mutex<Vec<Asked>>>,
}

impl Mock {
    /// Its certificate is as `openssl req -x509` makes one.
    fn start() -> Result<Self> {
        let mut fields = CertificateParams::new([API_SERVER.to_string()])?;
        fields.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate()?;
        let certificate = fields.self_signed(&key)?;
        #[expect(
            deprecated,
            reason = "ring builds quickly, and this link guards no secret"
        )]
        let tls = Arc::new(
            ServerConfig::builder()
                .with_no_client_auth()
                .with_single_cert(
                    vec![certificate.der().clone()],
                    PrivateKeyDer::Pkcs8(key.serialize_der().into()),
                )?,
        );
        let listener = TcpListener::bind((API_SERVER, 0))?;
        let mock = Self {
            address: listener.local_addr()?,
            certificate: certificate.pem(),
            asked: Arc::default(),
        };
        let asked = Arc::downgrade(&mock.asked);
        thread::spawn(move || {
            let clients = listener.incoming().flatten();
            for client in clients.take_while(|_| asked.strong_count() > 0) {
                let (tls, asked) = (tls.clone(), asked.clone());
                thread::spawn(move || serve(client, tls, &asked));
            }
        });
        Ok(mock)
    }

    /// Returns the kubeconfig and its token's file.
    fn kubeconfig(&self) -> Result<[PathBuf; 2]> {
        let folder = scratch("manners")?;
        fs::write(folder.join("ca.crt"), &self.certificate)?;
        let cluster = json!({
            "server": format!("https://{}", self.address),
            "certificate-authority": "ca.crt",
        });
        let file = json!({
            "clusters": [{ "name": "mock", "cluster": cluster }],
            "users": [{ "name": "mock", "user": { "tokenFile": "token" } }],
            "contexts": [{ "name": "mock", "context": { "cluster": "mock", "user": "mock" } }],
            "current-context": "mock",
        });
        fs::write(folder.join("kubeconfig"), file.to_string())?;
        Ok(["kubeconfig", "token"].map(|name| folder.join(name)))
    }

    fn await_requests(&self, count: usize, words: &str) -> Result<Vec<Asked>> {
        let what = format!("{count} requests have {words:?}");
        within(Duration::from_secs(30), &what, || {
            let mut asked = self.asked.lock().unwrap().clone();
            asked.retain(|asked| asked.head.contains(words));
            ensure!(asked.len() >= count, "{asked:?}");
            Ok(asked)
        })
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.asked = Arc::default();
        // This wakes the listener.
        let _ = TcpStream::connect(self.address);
    }
}

fn serve(client: TcpStream, tls: Arc<ServerConfig>, asked: &Weak<Mutex<Vec<Asked>>>) -> Result<()> {
    const LIST: &str = r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#;
    let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(tls)?, client));
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(stream.read_line(&mut head)? > 0, "the client has gone");
        }
        let answer = if head.contains("/services?") {
            let seconds = RETRY_AFTER.as_secs();
            format!("429 Too Many Requests\r\nRetry-After: {seconds}\r\nContent-Length: 0\r\n\r\n")
        } else if head.contains("watch=true") {
            // It ends at once, so that there are many to compare.
            "200 OK\r\nContent-Length: 0\r\n\r\n".to_owned()
        } else {
            format!("200 OK\r\nContent-Length: {}\r\n\r\n{LIST}", LIST.len())
        };
        let (at, asked) = (Instant::now(), asked.upgrade().context("it has ended")?);
        asked.lock().unwrap().push(Asked { at, head });
        write!(stream.get_mut(), "HTTP/1.1 {answer}")?;
        stream.get_mut().flush()?;
    }
}

fn busy_self_signed_server_is_treated_as_by_client_go(lab: &Lab) -> Result<()> {
    let mock = Mock::start()?;
    let [kubeconfig, token] = mock.kubeconfig()?;
    fs::write(&token, "first\n")?;
    let fields = json!({ "clientConnection": { "kubeconfig": kubeconfig } });
    let config = config_with(lab, &fields)?;
    let _asking = lab.node(0).agent.newcomer(None, &[&config])?;

    let watches = mock.await_requests(6, "watch=true")?;
    let length = |asked: &Asked| {
        let rest = asked.head.split_once("timeoutSeconds=")?.1;
        rest.split(['&', ' ']).next()?.parse::<u32>().ok()
    };
    let lengths: BTreeSet<_> = watches.iter().filter_map(length).collect();
    ensure!(
        lengths.len() > 1 && lengths.iter().all(|it| (300..600).contains(it)),
        "watches last {lengths:?} seconds"
    );

    mock.await_requests(1, "Bearer first\r\n")?;
    fs::write(&token, "second\n")?;
    mock.await_requests(1, "Bearer second\r\n")?;

    for pair in mock.await_requests(2, "/services?")?.windows(2) {
        let pause = pair[1].at - pair[0].at;
        ensure!(pause >= RETRY_AFTER, "it asked again after {pause:?}");
    }
    Ok(())
}
