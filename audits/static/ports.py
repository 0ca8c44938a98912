"""What usually listens on a port."""

# The only ports on which a `tcp` rule is no finding.
DATA_SERVICES = frozenset(
    {5432, 5433, 6432, 5439, 26257}  # PostgreSQL, PgBouncer, Redshift, CockroachDB
    | {3306, 33060, 1433, 1521}  # MySQL, SQL Server, Oracle
    | {6379, 6380, 11211}  # Redis, memcached
    | {27017, 27018, 27019, 9042, 7687, 5984}  # MongoDB, Cassandra, Neo4j, CouchDB
    | {9200, 8123, 9440, 8086}  # Elasticsearch, ClickHouse, InfluxDB
    | {6333, 6334, 19530}  # Qdrant, Milvus
    | {5671, 5672, 9092, 9093, 4222, 1883, 8883}  # AMQP, Kafka, NATS, MQTT
)

# One well-formed request to any of these runs code, reads secrets or reaches another host.
CONTROL_PLANES = {
    port: name
    for name, ports in {
        "Docker's API": (2375, 2376, 2377, 4243),
        "the Kubernetes API": (6443, 16443),
        "the kubelet": (10250, 10255),
        "etcd": (2379, 2380),
        "Vault": (8200,),
        "Consul": (8500, 8501),
        "Nomad": (4646,),
        "Proxmox": (8006,),
        "WinRM": (5985, 5986),
        "a proxy's admin API": (2019, 9901, 15000),
        "Jupyter": (8888, 8889),
        "Ray": (8265, 10001),
        "Dask or RStudio": (8786, 8787),
        "Spark": (6066, 7077, 8998),
        "a remote terminal or desktop": (5900, 6080, 7681),
        "a debugger": (2345, 5005, 5678, 5858, 9229),
        "a browser's remote control": (4444, 9222, 9515),
        "a proxy": (1080, 3128, 8118, 9050, 9051, 9150),
    }.items()
    for port in ports
}

_OTHERS = {
    **dict.fromkeys((80, 443, 8080, 8443), "web"),
    **dict.fromkeys((53, 853), "DNS"),
    **dict.fromkeys((25, 465, 587), "mail"),
    22: "SSH",
}


def describe_port(port: int) -> str:
    name = CONTROL_PLANES.get(port) or _OTHERS.get(port)
    return f"{port} ({name})" if name else str(port)
