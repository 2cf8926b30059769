"""source.py REQUIREMENT SHA256 FOLDER: unpacks a package's source archive. pip would begin to build it."""

import sys

from unearth import PackageFinder

requirement, digest, folder = sys.argv[1:]
finder, hashes = PackageFinder(no_binary=[":all:"]), {"sha256": [digest]}
finder.download_and_unpack(finder.find_best_match(requirement, hashes=hashes).best.link, folder, hashes=hashes)
