"""The most that gpuyard takes of any input. A test holds docs/reference/limits.md to these."""

KIB, MIB, GIB = 2**10, 2**20, 2**30

LARGEST_FILE = 2 * GIB
LARGEST_YAML = 64 * MIB
DEEPEST_YAML = 100
MOST_VALUES_A_CHARACTER = 20

MOST_PODS_A_GANG = 100_000
DEEPEST_QUEUE = 32
MOST_NODES_A_SCENARIO = 100_000

LARGEST_SCRAPE = 8 * MIB
# Parsing holds up everything else, at about a second for each MiB.
MOST_SAMPLES = 5000
LARGEST_SAMPLES = 512 * KIB
LONGEST_SAMPLE = 4096
