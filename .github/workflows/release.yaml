# Pushing the tag vX.Y.Z publishes that version: binaries and an image for amd64 and arm64, and the chart.
name: release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  chart:
    runs-on: ubuntu-24.04
    outputs:
      repository: ${{ steps.names.outputs.repository }}
      version: ${{ steps.names.outputs.version }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - id: names
        name: Package the chart
        run: |
          repository=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          .github/package-chart "$version" "$repository" dist
          printf 'repository=%s\nversion=%s\n' "$repository" "$version" >> "$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@v4
        with: {name: chart, path: dist, if-no-files-found: error}

  image:
    needs: chart
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.chart.outputs.repository }}:${{ needs.chart.outputs.version }}-${{ matrix.arch }}
      ARCHIVE: berth-${{ needs.chart.outputs.version }}-linux-${{ matrix.arch }}.tar.gz
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Build the image, and see that it starts
        run: |
          docker build --tag "$IMAGE" --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm "$IMAGE" --version
      - name: Take the binary out of it
        run: |
          mkdir dist
          docker cp "$(docker create "$IMAGE"):/berth" .
          tar -czf "dist/$ARCHIVE" berth LICENSE
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.arch }}", path: dist, if-no-files-found: error}
      - name: Push the image
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$IMAGE"

  publish:
    needs: [chart, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      IMAGE: ${{ needs.chart.outputs.repository }}:${{ needs.chart.outputs.version }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true}
      - name: Give both images one tag
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker buildx imagetools create --tag "$IMAGE" "$IMAGE-amd64" "$IMAGE-arm64"
      - name: Make the release
        run: |
          sha256sum berth-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" berth-* SHA256SUMS --repo "$GITHUB_REPOSITORY" --verify-tag \
            --generate-notes --notes "The image is $IMAGE."
