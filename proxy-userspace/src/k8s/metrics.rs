//! Requests to the API server, under the names that client-go gives them, and how long it has been
//! silent.

use std::{
    fmt,
    sync::{Arc, Mutex, PoisonError, Weak},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use hyper::{Request, Response};
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder},
    metrics::{MetricType, counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};
use tower::{Layer, Service};

use super::client::LONGEST_SILENCE;

const BUCKETS: [f64; 12] = [
    0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
];

type Label = (&'static str, String);

#[derive(Clone)]
pub struct ApiMetrics {
    pub staleness: Staleness,
    host: String,
    requests: Family<[Label; 3], Counter>,
    duration: Family<[Label; 2], Histogram>,
}

impl ApiMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let histograms: Family<_, Histogram> =
            Family::new_with_constructor(|| Histogram::new(BUCKETS));
        Self {
            staleness: add(
                registry,
                "sluice_api_staleness_seconds",
                "How long the quietest watch has not heard from the API server",
                Staleness::default(),
            ),
            host: String::new(),
            requests: add(
                registry,
                "rest_client_requests",
                "Requests to the API server",
                Family::default(),
            ),
            duration: add(
                registry,
                "rest_client_request_duration_seconds",
                "How long the API server took to start its answer",
                histograms,
            ),
        }
    }

    pub fn of_host(&self, host: &str) -> Self {
        Self {
            host: host.to_owned(),
            ..self.clone()
        }
    }
}

/// Without the user and password that a URL may have.
pub fn host_of(server: &hyper::Uri) -> &str {
    let authority = server.authority().map_or("", |it| it.as_str());
    authority.rsplit('@').next().unwrap_or_default()
}

#[derive(Clone, Debug, Default)]
pub struct Staleness(Arc<Mutex<Vec<Weak<Mutex<Heard>>>>>);

/// When one watch last heard from the server. It counts until it is dropped.
pub struct Contact(Arc<Mutex<Heard>>);

/// Lasts as long as a watch is open.
pub struct Open<'a>(&'a Contact);

#[derive(Debug)]
struct Heard {
    last: Instant,
    watch: Watch,
}

/// Since when.
#[derive(Clone, Copy, Debug)]
enum Watch {
    Open(Instant),
    Closed(Instant),
}

impl Heard {
    /// A quiet watch that stays open has had its pings answered.
    fn at(&self) -> Instant {
        let answered = Instant::now().checked_sub(LONGEST_SILENCE);
        match (self.watch, answered) {
            (Watch::Open(opened), Some(answered)) if opened < answered => self.last.max(answered),
            _ => self.last,
        }
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let mut heard = locked(&self.0.0);
        (heard.last, heard.watch) = (heard.at(), Watch::Closed(Instant::now()));
    }
}

impl Staleness {
    pub fn track(&self) -> Contact {
        let contact = Arc::new(Mutex::new(Heard {
            last: Instant::now(),
            watch: Watch::Closed(Instant::now()),
        }));
        let mut all = locked(&self.0);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&contact));
        Contact(contact)
    }

    /// For how long some kind of object has had no open watch.
    pub fn longest_gap(&self) -> Duration {
        let all = locked(&self.0);
        let watches = all.iter().filter_map(Weak::upgrade);
        let gaps = watches.filter_map(|it| match locked(&it).watch {
            Watch::Open(_) => None,
            Watch::Closed(since) => Some(since.elapsed()),
        });
        gaps.max().unwrap_or_default()
    }
}

impl Contact {
    pub fn renew(&self) {
        locked(&self.0).last = Instant::now();
    }

    pub fn open(&self) -> Open<'_> {
        locked(&self.0).watch = Watch::Open(Instant::now());
        Open(self)
    }
}

impl EncodeMetric for Staleness {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let all = locked(&self.0);
        let silences = all
            .iter()
            .filter_map(Weak::upgrade)
            .map(|it| locked(&it).at().elapsed());
        encoder.encode_gauge(&silences.max().unwrap_or_default().as_secs_f64())
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Gauge
    }
}

fn locked<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<S> Layer<S> for ApiMetrics {
    type Service = Measured<S>;

    fn layer(&self, inner: S) -> Measured<S> {
        Measured {
            inner,
            metrics: self.clone(),
        }
    }
}

pub struct Measured<S> {
    inner: S,
    metrics: ApiMetrics,
}

impl<S, In, Out> Service<Request<In>> for Measured<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let ApiMetrics {
            host,
            requests,
            duration,
            ..
        } = self.metrics.clone();
        let (method, start) = (request.method().to_string(), Instant::now());
        let response = self.inner.call(request);
        Box::pin(async move {
            let response = response.await;
            let code = match &response {
                Ok(response) => response.status().as_str().to_owned(),
                Err(_) => "<error>".to_owned(),
            };
            let labels = [("host", host.clone()), ("verb", method.clone())];
            duration
                .get_or_create(&labels)
                .observe(start.elapsed().as_secs_f64());
            requests
                .get_or_create(&[("code", code), ("host", host), ("method", method)])
                .inc();
            response
        })
    }
}

/// Registers `metric`, and gives it back.
pub fn add<M: prometheus_client::registry::Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}
