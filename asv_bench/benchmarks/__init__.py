"""The asv benchmarks. They use the public interface only, so they run on any commit."""
